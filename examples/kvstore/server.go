package main

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena"
)

type server struct {
	listener *verbena.Listener
	table    *verbena.Region
	writer   sync.Mutex // readers take no lock
}

func newServer(pd *verbena.PD, address string, slots int) (*server, error) {
	table, err := pd.Alloc(slots*slotSize, verbena.RemoteRead)
	if err != nil {
		return nil, err
	}
	for slot := range slices.Chunk(table.Bytes(), slotSize) {
		pack(slot, "", "")
	}
	listener, err := pd.Listen(address)
	if err != nil {
		return nil, err
	}
	return &server{listener: listener, table: table}, nil
}

// serve tells each client where the table is. When it has returned, nothing
// touches the table any more, and the device may be closed.
func (s *server) serve(ctx context.Context) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	where, _ := s.table.Remote().MarshalBinary()
	for {
		conn, err := s.listener.Accept(ctx, &verbena.ConnConfig{Data: where, MaxMessage: slotSize})
		if err != nil {
			return err
		}
		clients.Go(func() { s.takePuts(ctx, conn) })
	}
}

// takePuts stores each slot that a client sends, and answers with an error's
// text or with nothing.
func (s *server) takePuts(ctx context.Context, conn *verbena.Conn) {
	defer conn.Close()
	slot := make([]byte, slotSize)
	for {
		if _, err := conn.Receive(ctx, slot); err != nil {
			return
		}
		var answer []byte
		if err := s.store(slot); err != nil {
			answer = []byte(err.Error())
		}
		if conn.Send(ctx, answer) != nil {
			return
		}
	}
}

func (s *server) store(entry []byte) error {
	key, _, ok := unpack(entry)
	if !ok || key == "" {
		return errors.New("malformed entry")
	}
	s.writer.Lock()
	defer s.writer.Unlock()
	for at := range probe(key, s.table.Len()) {
		slot := s.table.Bytes()[at : at+slotSize]
		if held, _, _ := unpack(slot); held == key || held == "" {
			copy(slot, entry)
			return nil
		}
	}
	return errors.New("the table is full")
}
