package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/verbena-rdma/verbena"
)

// ends are the arguments of a command that either listens or dials.
type ends struct {
	Address address `arg:"" optional:"" help:"The host:port to connect to."`
	Listen  address `short:"l" placeholder:"ADDR" help:"Serve one client at host:port, then exit. With no host, on all addresses."`
}

func (e *ends) check() error {
	if (e.Address == "") == (e.Listen == "") {
		return errors.New("give either an address to connect to, or --listen ADDR")
	}
	return nil
}

// withPD runs f with a PD of the chosen device, and a context that SIGINT and
// SIGTERM end. Closing the device then tells the peer at once.
func (g *globals) withPD(ctx context.Context, f func(context.Context, *verbena.PD) error) error {
	dev, err := verbena.Open(g.Device)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal kills
	pd, err := dev.NewPD()
	if err == nil {
		err = f(ctx, pd)
	}
	if errors.Is(err, context.Canceled) {
		err = context.Cause(ctx)
	}
	return errors.Join(err, dev.Close())
}

func announce(at fmt.Stringer, dev *verbena.Device) {
	fmt.Fprintf(os.Stderr, "listening at %v on %s\n", at, dev.Name())
}

// via says how a connection runs.
func via(dev *verbena.Device, link verbena.Link) string {
	if link == "" {
		return dev.Name()
	}
	return dev.Name() + " over " + string(link)
}
