package memmap_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"net/netip"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/memmap"
	"github.com/verbena-rdma/verbena/mkey"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// connect returns the shared PD of a new device, a connection, and memory at its far end.
func connect(ctx context.Context) (*verbena.PD, *verbena.Conn, *verbena.Region) {
	dev, err := verbena.OpenWith(verbena.Software, verbena.Options{Link: verbena.LinkSHM, Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}})
	check(err)
	pd, err := memmap.GetPD(dev, nil)
	check(err)
	listener, err := pd.Listen("127.0.0.1:0")
	check(err)
	go func() { _, _ = listener.Accept(ctx, nil) }()
	conn, err := pd.Dial(ctx, listener.Addr().String(), nil)
	check(err)
	far, err := pd.Alloc(4096, verbena.RemoteRead|verbena.RemoteWrite)
	check(err)
	return pd, conn, far
}

func Example() {
	ctx := context.Background()
	pd, conn, far := connect(ctx)
	defer pd.Device().Close()
	defer memmap.PutPD(pd)

	// The program announces its memory once.
	arena, err := memmap.Alloc(1 << 20)
	check(err)
	defer func() { check(memmap.Unregister(arena)) }()

	// The transport then sends any slice of it.
	m, err := memmap.Open(pd, verbena.LocalWrite, nil)
	check(err)
	defer m.Close()
	buf := arena[5000:5005]
	copy(buf, "hello")
	span, err := m.Translate(buf)
	check(err)
	check(conn.Write(ctx, span, far.Remote()))

	fmt.Printf("%s\n", far.Bytes()[:5])
	// Output: hello
}

func ExampleNewXTSDomain() {
	ctx := context.Background()
	pd, conn, far := connect(ctx)
	defer pd.Device().Close()
	defer memmap.PutPD(pd)
	block, err := memmap.Alloc(4096)
	check(err)
	defer func() { check(memmap.Unregister(block)) }()
	m, err := memmap.Open(pd, verbena.LocalWrite, nil)
	check(err)
	defer m.Close()

	// The transport knows nothing of encryption.
	move := func(op verbena.Opcode, b memmap.Buffer) {
		check(m.Transfer(b, conn.QP(), func(loan memmap.Loan) error {
			return conn.Do(ctx, append(loan.Setup, verbena.Request{Op: op, Local: loan.Span, Remote: far.Remote()})...)
		}))
	}

	secret := make([]byte, 64)
	rand.Read(secret)
	dek, err := mkey.NewDEK(pd, secret, nil)
	check(err)
	pool, err := mkey.NewPool(pd, mkey.PoolConfig{Kind: mkey.Crypto, Keys: 16})
	check(err)
	encrypted := memmap.NewXTSDomain(m, pool, mkey.XTS{DEK: dek, BlockSize: 4096})

	copy(block, "plain text")
	move(verbena.OpWrite, memmap.Buffer{Domain: encrypted, Bytes: block, Offset: 7 * 4096})
	fmt.Println("the peer can read it:", string(far.Bytes()[:10]) == "plain text")
	clear(block)
	move(verbena.OpRead, memmap.Buffer{Domain: encrypted, Bytes: block, Offset: 7 * 4096})
	fmt.Printf("%s\n", block[:10])
	// Output:
	// the peer can read it: false
	// plain text
}
