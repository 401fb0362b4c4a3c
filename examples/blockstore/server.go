package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
)

// A server holds no DEK. Its key only checks the CRCs of arriving records.
type server struct {
	file    *os.File
	key     *mkey.Key
	records *verbena.Region
}

// serve takes one client at a time, until ctx ends.
func serve(ctx context.Context, pd *verbena.PD, address, path string) (err error) {
	var s server
	if s.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return err
	}
	defer s.file.Close()
	if s.key, err = mkey.New(pd, mkey.Signature); err != nil {
		return err
	}
	if s.records, err = pd.Alloc(batch*recordSize, verbena.LocalWrite); err != nil {
		return err
	}
	l, err := pd.Listen(address)
	if err != nil {
		return err
	}
	fmt.Println("listening at", l.Addr())
	for {
		conn, err := l.Accept(ctx, nil)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		if err := s.answer(ctx, conn); !errors.Is(err, verbena.ErrDisconnected) && ctx.Err() == nil {
			log.Printf("client %v: %v", conn.RemoteAddr(), err)
		}
		_ = conn.Close()
	}
}

func (s *server) answer(ctx context.Context, conn *verbena.Conn) error {
	message := make([]byte, 64)
	for {
		n, err := conn.Receive(ctx, message)
		if err != nil {
			return err
		}
		r, err := parseRequest(message[:n])
		if err == nil && r.Store {
			err = s.store(ctx, conn, r)
		} else if err == nil {
			err = s.load(ctx, conn, r)
		}
		var answer []byte
		if err != nil {
			answer = []byte(err.Error())
		}
		if err := conn.Send(ctx, answer); err != nil {
			return err
		}
	}
}

func (s *server) store(ctx context.Context, conn *verbena.Conn, r request) error {
	records := s.records.Slice(0, r.blocks()*recordSize)
	configure, checked, err := s.key.Configure(mkey.Config{
		Spans:  []verbena.Span{records},
		Access: verbena.LocalWrite,
		Blocks: &mkey.Blocks{Wire: crc, Memory: crc},
	})
	if err != nil {
		return err
	}
	err = conn.Do(ctx, configure, verbena.Request{Op: verbena.OpRead, Local: checked, Remote: r.Records})
	if err := errors.Join(err, check(s.key, r.First)); err != nil {
		return err
	}
	if _, err := s.file.WriteAt(records.Bytes(), int64(r.First)*recordSize); err != nil {
		return err
	}
	return s.file.Sync()
}

// load sends records as they are stored, and leaves their CRCs for the client's key to check.
func (s *server) load(ctx context.Context, conn *verbena.Conn, r request) error {
	records := s.records.Slice(0, r.blocks()*recordSize)
	n, err := s.file.ReadAt(records.Bytes(), int64(r.First)*recordSize)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("block %d is not in the store", int64(r.First)+int64(n/recordSize))
	}
	if err != nil {
		return err
	}
	return conn.Write(ctx, records, r.Records)
}
