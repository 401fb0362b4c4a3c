// Srqserver serves many connections with one shared receive queue and one
// completion queue, so that its buffers follow its load and not the number of
// its clients. It answers each message with its CRC-32.
//
//	srqserver -listen 127.0.0.1:7471 &
//	srqserver -dial 127.0.0.1:7471 -conns 1000
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/verbena-rdma/verbena"
)

// maxMessage is the longest message that a client may send.
const maxMessage = 4096

func main() {
	listen := flag.String("listen", "", "serve at this `host:port`, until interrupted")
	dial := flag.String("dial", "", "be the clients of the server at this `host:port`")
	conns := flag.Int("conns", 100, "how many clients to be")
	flag.Parse()
	if (*listen == "") == (*dial == "") {
		log.Fatal("give one of -listen and -dial")
	}
	if err := run(*listen, *dial, *conns); err != nil {
		log.Fatal(err)
	}
}

func run(listen, dial string, conns int) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	dev, err := verbena.Open("")
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	if dial != "" {
		if err = runClients(ctx, pd, dial, conns); err == nil {
			fmt.Println(conns, "connections got the right answers")
		}
		return err
	}
	l, err := pd.Listen(listen)
	if err != nil {
		return err
	}
	fmt.Println("listening at", l.Addr())
	if err := serve(ctx, pd, l); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}
