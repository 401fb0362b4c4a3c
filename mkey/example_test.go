//go:build linux

package mkey_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mkey"
)

// open returns a PD, and a connection from it to itself.
func open() (*verbena.PD, *verbena.Conn) {
	dev := must(verbena.OpenWith(verbena.Software, verbena.Options{Link: verbena.LinkSHM, Addrs: []netip.Addr{testenv.Loopback()}}))
	pd := must(dev.NewPD())
	e, _ := connect(pd, pd, defaults)
	return pd, e.conn
}

// One write gathers two buffers and appends their CRC32C.
func Example() {
	pd, conn := open()
	defer pd.Device().Close()
	head := must(pd.Register([]byte("1234"), 0))
	body := must(pd.Register([]byte("56789"), 0))
	target := must(pd.Alloc(13, verbena.RemoteWrite)) // a peer's, in a real program

	key := must(mkey.New(pd, mkey.Signature))
	configure, span, err := key.Configure(mkey.Config{Spans: []verbena.Span{head.Span(), body.Span()}, CRC: &mkey.CRC{}})
	if err != nil {
		log.Fatal(err)
	}
	if err := conn.Do(context.Background(), configure, verbena.Request{Op: verbena.OpWrite, Local: span, Remote: target.Remote()}); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s %x\n", target.Bytes()[:9], target.Bytes()[9:])
	// Output: 123456789 839206e3
}

// Reading a key into its own buffer encrypts that in place.
func ExampleXTS() {
	pd, conn := open()
	defer pd.Device().Close()
	secret := []byte("two keys of sixteen bytes each..") // use crypto/rand
	dek := must(mkey.NewDEK(pd, secret, nil))
	clear(secret)
	buf := must(pd.Alloc(4096, verbena.LocalWrite))
	copy(buf.Bytes(), "plain text")

	key := must(mkey.New(pd, mkey.Crypto))
	for _, encrypted := range []mkey.Side{mkey.Wire, mkey.Memory} {
		configure, span, err := key.Configure(mkey.Config{
			Spans: []verbena.Span{buf.Span()}, Access: verbena.RemoteRead,
			XTS: &mkey.XTS{DEK: dek, BlockSize: 4096, Tweak: 7, Encrypted: encrypted},
		})
		if err != nil {
			log.Fatal(err)
		}
		if err := conn.Do(context.Background(), configure, verbena.Request{Op: verbena.OpRead, Local: buf.Span(), Remote: span.Remote()}); err != nil {
			log.Fatal(err)
		}
		fmt.Println(string(buf.Bytes()[:10]) == "plain text")
	}
	// Output:
	// false
	// true
}

// A mismatch fails no request: the key remembers it.
func ExampleKey_Check() {
	pd, conn := open()
	defer pd.Device().Close()
	message := must(pd.Register([]byte("123456780\x83\x92\x06\xe3"), verbena.RemoteRead))
	buf := must(pd.Alloc(9, verbena.LocalWrite))

	key := must(mkey.New(pd, mkey.Signature))
	configure, span, err := key.Configure(mkey.Config{Spans: []verbena.Span{buf.Span()}, Access: verbena.LocalWrite, CRC: &mkey.CRC{}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(conn.Do(context.Background(), configure, verbena.Request{Op: verbena.OpRead, Local: span, Remote: message.Remote()}))
	if bad, ok := errors.AsType[*mkey.SignatureError](key.Check()); ok {
		fmt.Printf("wrong %v %#x at %v offset %d\n", bad.Part, bad.Actual, bad.Side, bad.Offset)
	}
	// Output:
	// <nil>
	// wrong checksum 0xe3069283 at wire offset 12
}

// A strided layout picks one column out of a table.
func ExamplePool() {
	pd, conn := open()
	defer pd.Device().Close()
	table := must(pd.Register([]byte("r...d...m...a..."), 0))
	target := must(pd.Alloc(4, verbena.RemoteWrite))

	pool := must(mkey.NewPool(pd, mkey.PoolConfig{Kind: mkey.Plain, Keys: 64}))
	var keys [1]*mkey.Key
	if err := pool.Get(keys[:]); err != nil {
		log.Fatal(err)
	}
	configure, span, err := keys[0].Configure(mkey.Config{Strides: []mkey.Stride{{Span: table.Span(), Len: 1, Skip: 3}}, Rounds: 4})
	if err != nil {
		log.Fatal(err)
	}
	err = conn.Do(context.Background(), configure, verbena.Request{Op: verbena.OpWrite, Local: span, Remote: target.Remote()})
	fmt.Println(string(target.Bytes()), err, pool.Put(keys[0]))
	// Output: rdma <nil> <nil>
}
