package main

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/stream"
)

func TestServeAndGet(t *testing.T) {
	host := testenv.Loopback().String()
	t.Setenv("VERBENA_ADDR", host)
	l, err := stream.Listen(host + ":0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	file := make([]byte, 5<<20) // more than a window
	_, _ = rand.NewChaCha8([32]byte{}).Read(file)
	served := make(chan error, 1)
	go func() { served <- serve(l, fstest.MapFS{"file": {Data: file}}) }()
	url := "http://" + l.Addr().String()

	var got bytes.Buffer
	if err := get(t.Context(), &got, url+"/file"); err != nil || !bytes.Equal(got.Bytes(), file) {
		t.Errorf("got %d bytes that differ from the file, or an error: %v", got.Len(), err)
	}
	if err := get(t.Context(), io.Discard, url+"/missing"); err == nil || !strings.Contains(err.Error(), "404") {
		t.Errorf("a missing file: %v", err)
	}

	l.Close()
	if err := <-served; !errors.Is(err, net.ErrClosed) {
		t.Errorf("serve ended with %v", err)
	}
	if err := get(t.Context(), io.Discard, url+"/file"); !errors.Is(err, verbena.ErrNoListener) {
		t.Errorf("after the server has gone: %v", err)
	}
}
