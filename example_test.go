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

// connected returns both ends of a connection. They are usually in two programs.
func connected(pd *verbena.PD) (client, server *verbena.Conn) {
	listener, err := pd.Listen("127.0.0.1:0")
	check(err)
	defer listener.Close()
	accepted := make(chan *verbena.Conn)
	go func() {
		conn, err := listener.Accept(context.Background(), nil)
		check(err)
		accepted <- conn
	}()
	client, err = pd.Dial(context.Background(), listener.Addr().String(), nil)
	check(err)
	return client, <-accepted
}

// Messages need no region. Those that were sent before a Close still arrive.
func ExampleConn_Receive() {
	ctx := context.Background()
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	client, server := connected(pd)

	check(client.Send(ctx, []byte("hello")))
	check(client.Close())

	buf := make([]byte, 64)
	n, err := server.Receive(ctx, buf)
	fmt.Printf("%s %v\n", buf[:n], err)
	_, err = server.Receive(ctx, buf)
	fmt.Println(errors.Is(err, verbena.ErrDisconnected))
	// Output:
	// hello <nil>
	// true
}

// A word in the server's memory is a lock, which its clients take without its help.
func ExampleConn_CompareSwap() {
	ctx := context.Background()
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	lock, err := pd.Alloc(8, verbena.RemoteAtomic)
	check(err)
	client, _ := connected(pd)

	for _, id := range []uint64{7, 8} {
		holder, err := client.CompareSwap(ctx, lock.Remote(), 0, id)
		check(err)
		fmt.Println(id, "has the lock:", holder == 0)
	}
	// Output:
	// 7 has the lock: true
	// 8 has the lock: false
}

// A server lends part of a region for a while.
func ExampleWindow() {
	ctx := context.Background()
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	client, server := connected(pd)
	region, err := pd.Register([]byte("public, secret"), verbena.WindowBind)
	check(err)
	buf, err := pd.Alloc(6, verbena.LocalWrite)
	check(err)

	window, err := pd.NewWindow(verbena.WindowType2)
	check(err)
	bind, remote, err := window.Bind(region.Slice(0, 6), verbena.RemoteRead)
	check(err)
	check(server.Do(ctx, bind))
	check(client.Read(ctx, buf.Span(), remote))
	fmt.Printf("%s\n", buf.Bytes())

	check(server.Do(ctx, window.Unbind()))
	fmt.Println(errors.Is(client.Read(ctx, buf.Span(), remote), verbena.StatusRemoteAccess))
	// Output:
	// public
	// true
}

// A client finds a datagram service by host and port, and sends to it.
func ExamplePD_Resolve() {
	ctx := context.Background()
	dev, err := verbena.Open("")
	check(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	check(err)
	cq, err := dev.NewCQ(verbena.CQConfig{})
	check(err)
	newQP := func() *verbena.QP {
		qp, err := pd.NewQP(verbena.QPConfig{Type: verbena.UD, SendCQ: cq})
		check(err)
		check(qp.Activate(verbena.DefaultQKey))
		return qp
	}

	server := newQP()
	inbox, err := pd.Alloc(verbena.GRHSize+64, verbena.LocalWrite)
	check(err)
	_, err = server.PostRecv([]verbena.Receive{{Local: inbox.Span()}})
	check(err)
	service, err := server.Announce("127.0.0.1:0", nil)
	check(err)

	to, _, err := pd.Resolve(ctx, service.Addr().String(), nil)
	check(err)
	_, err = newQP().Post([]verbena.Request{{Op: verbena.OpSend, To: to, Inline: []byte("hello"), Unsignaled: true}})
	check(err)

	var got [1]verbena.Completion
	_, err = cq.Wait(ctx, got[:])
	check(err)
	fmt.Printf("%s\n", inbox.Bytes()[verbena.GRHSize:got[0].Len])
	// Output: hello
}
