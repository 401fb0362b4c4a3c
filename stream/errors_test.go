package stream

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestDialErrorsReadLikeTCPs(t *testing.T) {
	p := verbenatest.NewPair(t, nil)
	cfg := Config{PD: p.Client.PD}
	_, err := cfg.Dial(t.Context(), p.Server.Addr.String()+":1")
	want := fmt.Sprintf("dial rdma %v:1: nothing listens there", p.Server.Addr)
	if !errors.Is(err, verbena.ErrNoListener) || err.Error() != want || os.IsTimeout(err) {
		t.Errorf("got %v, want %s", err, want)
	}

	neverAccepts := must(p.Server.PD.Listen(":0"))
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err = cfg.Dial(ctx, neverAccepts.Addr().String()); !os.IsTimeout(err) {
		t.Errorf("not a timeout: %v", err)
	}
}
