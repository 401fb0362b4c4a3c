// Blockstore keeps a file on a server that never sees its plain text. The
// client's memory key encrypts each block, with its number as the tweak, and
// adds a CRC32C. The server moves the blocks by one-sided reads and writes.
//
//	head -c 64 /dev/urandom >secret
//	blockstore serve 127.0.0.1:7471 store.img &
//	blockstore put 127.0.0.1:7471 secret <report.pdf
//	blockstore get 127.0.0.1:7471 secret >copy.pdf
package main

import (
	"context"
	"log"
	"os"
	"os/signal"

	"github.com/verbena-rdma/verbena"
)

const usage = `usage:
  blockstore serve HOST:PORT STORE
  blockstore put HOST:PORT KEYFILE <input
  blockstore get HOST:PORT KEYFILE >output`

var commands = map[string]func(ctx context.Context, pd *verbena.PD, address, path string) error{
	"serve": serve,
	"put":   withClient(func(ctx context.Context, c *client) error { return c.put(ctx, os.Stdin) }),
	"get":   withClient(func(ctx context.Context, c *client) error { return c.get(ctx, os.Stdout) }),
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 4 || commands[os.Args[1]] == nil {
		log.Fatal(usage)
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal("blockstore: ", err)
	}
}

func run(command, address, path string) error {
	ctx := context.Background()
	if command == "serve" {
		var stop func()
		ctx, stop = signal.NotifyContext(ctx, os.Interrupt)
		defer stop()
	}
	dev, err := verbena.Open(verbena.Software)
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	return commands[command](ctx, pd, address, path)
}
