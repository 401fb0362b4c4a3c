package main

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/verbenatest"
)

// start runs a server, and returns it with a function that makes clients.
func start(t *testing.T, slots int) (*server, func() *client) {
	p := verbenatest.NewPair(t, &verbenatest.Options{FullSpeed: true})
	s, err := newServer(p.Server.PD, ":0", slots)
	if err != nil {
		t.Fatal(err)
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.serve(t.Context()) })
	t.Cleanup(serving.Wait)
	return s, func() *client {
		c, err := dial(t.Context(), p.Client.PD, s.listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		return c
	}
}

func TestFillTable(t *testing.T) {
	_, connect := start(t, 4)
	c, ctx := connect(), t.Context()
	if _, err := c.get(ctx, "a"); !errors.Is(err, errNotFound) {
		t.Fatalf("get from an empty table: %v", err)
	}
	keys := []string{"a", "b", "c", "d"}
	for _, key := range keys {
		if err := errors.Join(c.put(ctx, key, "old"), c.put(ctx, key, "new "+key)); err != nil {
			t.Fatal(err)
		}
	}
	for _, key := range keys {
		if value, err := c.get(ctx, key); value != "new "+key || err != nil {
			t.Errorf("get %s = %q, %v", key, value, err)
		}
	}
	if err := c.put(ctx, "e", ""); err == nil || !strings.Contains(err.Error(), "full") {
		t.Errorf("put into a full table: %v", err)
	}
	if err := c.put(ctx, "a", strings.Repeat("x", slotSize)); !errors.Is(err, errEntrySize) {
		t.Errorf("put of a long value: %v", err)
	}
}

func TestTornSlotIsNeverReturned(t *testing.T) {
	s, connect := start(t, 1)
	c := connect()
	before, after := strings.Repeat("o", 200), strings.Repeat("n", 200)
	if err := c.put(t.Context(), "k", before); err != nil {
		t.Fatal(err)
	}

	// Stop the server's update half way.
	update := make([]byte, slotSize)
	pack(update, "k", after)
	copy(s.table.Bytes(), update[:slotSize/2])
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if value, err := c.get(ctx, "k"); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("get of a torn slot = %q, %v", value, err)
	}

	copy(s.table.Bytes(), update)
	if value, err := c.get(t.Context(), "k"); value != after || err != nil {
		t.Fatalf("get after the update = %q, %v", value, err)
	}
}
