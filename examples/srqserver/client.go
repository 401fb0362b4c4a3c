package main

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"

	"github.com/verbena-rdma/verbena"
)

// runClients makes n connections, then has them all ask at once.
func runClients(ctx context.Context, pd *verbena.PD, address string, n int) error {
	cfg := &verbena.ConnConfig{MaxMessage: maxMessage, QP: verbena.QPConfig{SendDepth: 1, RecvDepth: 1}}
	var conns []*verbena.Conn
	for range n {
		conn, err := pd.Dial(ctx, address, cfg)
		if err != nil {
			return err
		}
		defer conn.Close()
		conns = append(conns, conn)
	}
	errs := make([]error, len(conns))
	var asking sync.WaitGroup
	for i, conn := range conns {
		asking.Go(func() {
			for size := 1; size <= maxMessage && errs[i] == nil; size *= 8 {
				errs[i] = ask(ctx, conn, size)
			}
		})
	}
	asking.Wait()
	return errors.Join(errs...)
}

func ask(ctx context.Context, conn *verbena.Conn, size int) error {
	message, answer := make([]byte, size), make([]byte, 4)
	_, _ = rand.Read(message)
	if err := conn.Send(ctx, message); err != nil {
		return err
	}
	if _, err := conn.Receive(ctx, answer); err != nil {
		return err
	}
	if got, want := binary.BigEndian.Uint32(answer), crc32.ChecksumIEEE(message); got != want {
		return fmt.Errorf("the server's checksum is %#x, not %#x", got, want)
	}
	return nil
}
