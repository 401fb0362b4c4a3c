package systemtest

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

const regionSize = 128 << 10

var links = map[string]verbena.Link{"shm": verbena.LinkSHM, "udp": verbena.LinkUDP}

func TestMain(m *testing.M) {
	testenv.PlayRole(map[string]func([]string){"peer": playPeer})
	os.Exit(m.Run())
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A side is one end of a connection, with a region that the other end may use.
type side struct {
	conn   *verbena.Conn
	region *verbena.Region
	remote verbena.Remote
	rounds byte
}

func openPD(link string, addr netip.Addr) *verbena.PD {
	dev := must(verbena.OpenWith(verbena.Software, verbena.Options{Link: links[link], Addrs: []netip.Addr{addr}}))
	return must(dev.NewPD())
}

// meet connects, by dialing or by accepting, and swaps regions.
func meet(pd *verbena.PD, connect func(*verbena.ConnConfig) (*verbena.Conn, error)) *side {
	s := &side{region: must(pd.Alloc(3*regionSize, verbena.RemoteRead|verbena.RemoteWrite))}
	s.conn = must(connect(&verbena.ConnConfig{
		Data:  must(s.region.Slice(2*regionSize, 3*regionSize).Remote().MarshalBinary()),
		Retry: verbena.Retry{Timeout: 250 * time.Millisecond},
	}))
	if err := s.remote.UnmarshalBinary(s.conn.Data()); err != nil {
		panic(err)
	}
	return s
}

// transfer writes new bytes to the other end and reads them back.
func (s *side) transfer(ctx context.Context) error {
	out, back := s.region.Slice(0, regionSize), s.region.Slice(regionSize, 2*regionSize)
	s.rounds++
	copy(out.Bytes(), bytes.Repeat([]byte{s.rounds, 1, 2, 3}, regionSize/4))
	if err := s.conn.Write(ctx, out, s.remote); err != nil {
		return err
	}
	if err := s.conn.Read(ctx, back, s.remote); err != nil {
		return err
	}
	if !bytes.Equal(out.Bytes(), back.Bytes()) {
		return fmt.Errorf("round %d read back other bytes than it wrote", s.rounds)
	}
	return nil
}

func (s *side) close() {
	s.conn.Close()
	s.region.Close()
}

// playPeer dials, and then transfers once for each line of its input.
func playPeer(args []string) {
	ctx, pd := context.Background(), openPD(args[0], netip.MustParseAddr(args[1]))
	s := meet(pd, func(cfg *verbena.ConnConfig) (*verbena.Conn, error) { return pd.Dial(ctx, args[2], cfg) })
	for word := ""; ; {
		if _, err := fmt.Scanln(&word); err != nil {
			return
		}
		if err := s.transfer(ctx); err != nil {
			panic(err)
		}
		fmt.Println("done")
	}
}

// A server is the test's own process.
type server struct {
	t        *testing.T
	link     string
	pd       *verbena.PD
	listener *verbena.Listener
}

func newServer(t *testing.T, link string) *server {
	addr := testenv.Loopback()
	s := &server{t: t, link: link, pd: openPD(link, addr)}
	t.Cleanup(func() { s.pd.Device().Close() })
	s.listener = must(s.pd.Listen(addr.String() + ":0"))
	return s
}

func (s *server) connectToItself() {
	accepted := make(chan *verbena.Conn)
	go func() { accepted <- must(s.listener.Accept(s.t.Context(), nil)) }()
	dialed := must(s.pd.Dial(s.t.Context(), s.listener.Addr().String(), nil))
	(<-accepted).Close()
	dialed.Close()
}

// A peer is a child process and the server's side of its connection.
type peer struct {
	*testenv.Child
	*side
	t *testing.T
}

func (s *server) spawn(addr netip.Addr) *peer {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	child := testenv.Spawn(s.t, 0, "peer", s.link, addr, s.listener.Addr())
	return &peer{child, meet(s.pd, func(cfg *verbena.ConnConfig) (*verbena.Conn, error) { return s.listener.Accept(ctx, cfg) }), s.t}
}

// exchange moves checked data, started by each end in turn.
func (p *peer) exchange() {
	p.t.Helper()
	for range 2 { // the second takes the one-copy path where there is one
		var done string
		p.Tell("transfer")
		p.Hear(&done)
		if err := p.transfer(p.t.Context()); err != nil {
			p.t.Fatal(err)
		}
	}
}

func eachLink(t *testing.T, test func(*testing.T, *server)) {
	for _, link := range []string{"shm", "udp"} {
		t.Run(link, func(t *testing.T) { test(t, newServer(t, link)) })
	}
}
