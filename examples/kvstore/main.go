// Kvstore is a key-value store whose clients look keys up with one-sided reads,
// so that a lookup runs none of the server's code.
//
//	kvstore serve 127.0.0.1:7471 &
//	kvstore put 127.0.0.1:7471 colour violet
//	kvstore get 127.0.0.1:7471 colour
//
// A read can overlap the server's update of the same slot, and return a mix of
// old and new bytes. Each slot therefore has a checksum, and a client that finds
// it wrong reads again.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/verbena-rdma/verbena"
)

var errUsage = errors.New("usage: kvstore serve ADDR | put ADDR KEY VALUE | get ADDR KEY")

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "kvstore:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) < 2 || len(args) != map[string]int{"serve": 2, "get": 3, "put": 4}[args[0]] {
		return errUsage
	}
	dev, err := verbena.Open("")
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.NewPD()
	if err != nil {
		return err
	}

	if args[0] == "serve" {
		s, err := newServer(pd, args[1], 4096)
		if err != nil {
			return err
		}
		return s.serve(ctx)
	}
	c, err := dial(ctx, pd, args[1])
	if err != nil {
		return err
	}
	if args[0] == "put" {
		return c.put(ctx, args[2], args[3])
	}
	value, err := c.get(ctx, args[2])
	if err != nil {
		return err
	}
	_, err = fmt.Println(value)
	return err
}
