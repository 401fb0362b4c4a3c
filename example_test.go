package verbena_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/verbena-rdma/verbena"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A server offers a region, and a client writes to it without the server's help.
func Example() {
	ctx := context.Background()
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)

	// The server hands its region's Remote to whoever connects.
	inbox, err := pd.Alloc(4096, verbena.RemoteWrite)
	check(err)
	offer, err := inbox.Remote().MarshalBinary()
	check(err)
	listener, err := pd.Listen("127.0.0.1:0")
	check(err)
	accepted := make(chan error)
	go func() {
		_, err := listener.Accept(ctx, &verbena.ConnConfig{Data: offer})
		accepted <- err
	}()

	// The client is usually another process, or another host.
	conn, err := pd.Dial(ctx, listener.Addr().String(), nil)
	check(err)
	var remote verbena.Remote
	check(remote.UnmarshalBinary(conn.Data()))
	message, err := pd.Register([]byte("hello"), 0)
	check(err)
	check(conn.Write(ctx, message.Span(), remote))

	check(<-accepted)
	fmt.Printf("%s\n", inbox.Bytes()[:5])
	// Output: hello
}

// Two QPs are connected by hand, and a batch of requests goes out with one doorbell.
func ExampleQP_Connect() {
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	cq, err := dev.NewCQ(verbena.CQConfig{})
	check(err)

	var qps [2]*verbena.QP
	var ends [2]verbena.Endpoint // two programs would marshal and swap these
	for i := range qps {
		qps[i], err = pd.NewQP(verbena.QPConfig{SendCQ: cq})
		check(err)
		ends[i], err = qps[i].Endpoint(netip.MustParseAddr("127.0.0.1"))
		check(err)
	}
	check(qps[0].Connect(ends[0], ends[1], verbena.Retry{}))
	check(qps[1].Connect(ends[1], ends[0], verbena.Retry{}))

	region, err := pd.Alloc(12, verbena.RemoteWrite)
	check(err)
	remote := region.Remote()
	_, err = qps[0].Post([]verbena.Request{
		{Op: verbena.OpWrite, Inline: []byte("world"), Remote: remote.Slice(7, 12), Unsignaled: true},
		{Op: verbena.OpWrite, Inline: []byte("hello, "), Remote: remote, ID: 42},
	})
	check(err)
	done := make([]verbena.Completion, 16)
	n, err := cq.Wait(context.Background(), done)
	check(err)
	for _, c := range done[:n] {
		fmt.Println(c.ID, c.Kind, c.Status)
	}
	fmt.Printf("%s\n", region.Bytes())
	// Output:
	// 42 write success
	// hello, world
}

func ExampleQP_Modify() {
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	cq, err := dev.NewCQ(verbena.CQConfig{})
	check(err)
	qp, err := pd.NewQP(verbena.QPConfig{SendCQ: cq})
	check(err)

	err = qp.Modify(verbena.StateInit, verbena.QPChange{Port: new(1), PKeyIndex: new(0)})
	fmt.Println(err)
	// Output: verbena: modify QP: invalid argument: RESET to INIT needs Access (RC QP)
}

func ExampleListener_Next() {
	ctx := context.Background()
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	listener, err := pd.Listen("127.0.0.1:0")
	check(err)
	go func() {
		if request, err := listener.Next(ctx); err == nil && request.Data()[0] < 2 {
			_ = request.Reject([]byte{2})
		}
	}()

	_, err = pd.Dial(ctx, listener.Addr().String(), &verbena.ConnConfig{Data: []byte{1}})
	if rejected, ok := errors.AsType[*verbena.RejectError](err); ok {
		fmt.Println("the server wants version", rejected.Data[0])
	}
	// Output: the server wants version 2
}
