package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/netip"
	"strings"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/stream"
)

// loopback keeps the examples on this host. A program can just as well call
// stream.Listen and stream.Dial, which open the default device.
func loopback() (stream.Config, func()) {
	dev, err := verbena.OpenWith("", verbena.Options{Link: verbena.LinkSHM, Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}})
	if err != nil {
		log.Fatal(err)
	}
	pd, err := dev.NewPD()
	if err != nil {
		log.Fatal(err)
	}
	return stream.Config{PD: pd}, func() { dev.Close() }
}

func Example() {
	cfg, closeDevice := loopback()
	defer closeDevice()

	l, err := cfg.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		c, err := l.Accept()
		if err != nil {
			return
		}
		defer c.Close()
		if question, err := io.ReadAll(c); err == nil {
			fmt.Fprint(c, strings.ToUpper(string(question)))
		}
	}()

	c, err := cfg.Dial(context.Background(), l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Fprint(c, "hello")
	if err := c.CloseWrite(); err != nil {
		log.Fatal(err)
	}
	answer, err := io.ReadAll(c)
	fmt.Println(string(answer), err)
	// Output: HELLO <nil>
}

func ExampleConfig_DialContext() {
	cfg, closeDevice := loopback()
	defer closeDevice()

	l, err := cfg.Listen("127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "served ", r.URL.Path, " over RDMA")
	})}
	defer server.Close()
	go func() { _ = server.Serve(l) }()

	client := &http.Client{Transport: &http.Transport{DialContext: cfg.DialContext}}
	defer client.CloseIdleConnections()
	resp, err := client.Get("http://" + l.Addr().String() + "/index")
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	fmt.Println(string(body), err)
	// Output: served /index over RDMA <nil>
}
