package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
)

var errNotFound = errors.New("no such key")

// A client makes one call at a time. Closing its PD closes it.
type client struct {
	conn  *verbena.Conn
	table verbena.Remote
	slot  *verbena.Region
}

func dial(ctx context.Context, pd *verbena.PD, address string) (c *client, err error) {
	c = new(client)
	if c.slot, err = pd.Alloc(slotSize, verbena.LocalWrite); err != nil {
		return nil, err
	}
	if c.conn, err = pd.Dial(ctx, address, &verbena.ConnConfig{MaxMessage: slotSize}); err != nil {
		return nil, err
	}
	return c, c.table.UnmarshalBinary(c.conn.Data())
}

func (c *client) get(ctx context.Context, key string) (string, error) {
	for at := range probe(key, int(c.table.Len)) {
		held, value, err := c.readSlot(ctx, at)
		if err != nil {
			return "", err
		}
		if held == "" {
			break
		}
		if held == key {
			return value, nil
		}
	}
	return "", fmt.Errorf("%w: %q", errNotFound, key)
}

// readSlot reads until it gets a slot that is whole.
func (c *client) readSlot(ctx context.Context, at int) (key, value string, err error) {
	for {
		if err := c.conn.Read(ctx, c.slot.Span(), c.table.Slice(at, at+slotSize)); err != nil {
			return "", "", err
		}
		if key, value, ok := unpack(c.slot.Bytes()); ok {
			return key, value, nil
		}
	}
}

func (c *client) put(ctx context.Context, key, value string) error {
	if key == "" || headerSize+len(key)+len(value) > slotSize {
		return errEntrySize
	}
	buf := make([]byte, slotSize)
	pack(buf, key, value)
	if err := c.conn.Send(ctx, buf); err != nil {
		return err
	}
	n, err := c.conn.Receive(ctx, buf)
	if err == nil && n > 0 {
		return fmt.Errorf("the server says: %s", buf[:n])
	}
	return err
}
