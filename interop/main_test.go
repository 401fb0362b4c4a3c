//go:build linux && interop

package interop

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
	_ "github.com/verbena-rdma/verbena/nic"
)

// The environment of the two inner runs.
var (
	side  = os.Getenv("INTEROP_SIDE")
	tools = os.Getenv("INTEROP_TOOLS") // holds verbena and conformance.test
	guest = side == "guest"
)

// The addresses that rxe-vm gives out, IPv4 first.
var (
	hostAddrs  = [2]netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}
	guestAddrs = [2]netip.Addr{netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::2")}
)

const patience = time.Minute

var control net.Listener

func TestMain(m *testing.M) {
	flag.Parse()
	if side == "" || os.Getenv("RXE_SHARE") == "" {
		if err := boot(); err != nil {
			log.Fatal(err)
		}
		return
	}
	if !guest {
		var err error
		if control, err = net.Listen("tcp", controlAddr()); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
}

func controlAddr() string { return netip.AddrPortFrom(hostAddrs[0], 7000).String() }

// boot builds the programs under test, and runs this one on both sides.
func boot() error {
	dir, err := os.MkdirTemp("", "interop")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	self, err := os.Executable()
	if err != nil {
		return err
	}
	inner := `INTEROP_SIDE=%s "$INTEROP_TEST" -test.v=` + fmt.Sprint(testing.Verbose()) + ` -test.run "$INTEROP_RUN" 2>&1 | sed -u 's/^/%[1]s: /'; exit "${PIPESTATUS[0]}"`
	for _, args := range [][]string{
		{"go", "build", "-o", dir, "../cmd/verbena"},
		{"go", "test", "-c", "-o", dir, "../conformance"},
		{"../scripts/rxe-vm", "--timeout", "800", "--kernel", cmp.Or(os.Getenv("INTEROP_KERNEL"), "linux-image-amd64"),
			"--host", fmt.Sprintf(inner, "host"), "--", "bash", "-c", fmt.Sprintf(inner, "guest")},
	} {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "INTEROP_TOOLS="+dir, "INTEROP_TEST="+self,
			"INTEROP_RUN="+flag.Lookup("test.run").Value.String())
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%s: %w", args[0], err)
		}
	}
	return nil
}

// A peer is one side's part in one test.
type peer struct {
	*testing.T
	ctx          context.Context
	mine, theirs netip.Addr
	// leads is set on the side that the subtest is named after.
	leads bool

	out *json.Encoder
	in  *json.Decoder
	pd  *v.PD
}

// meet joins the other side's run of the same test. If either fails, the other does at its next swap.
func meet(t *testing.T, family int) *peer {
	p := &peer{T: t, mine: hostAddrs[family], theirs: guestAddrs[family]}
	var c net.Conn
	var err error
	if guest {
		p.mine, p.theirs = p.theirs, p.mine
		for range 600 {
			if c, err = net.Dial("tcp", controlAddr()); err == nil {
				break
			}
			time.Sleep(100 * time.Millisecond)
		}
	} else {
		c, err = control.Accept()
	}
	p.ok(err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	p.ctx = ctx
	t.Cleanup(func() {
		cancel()
		_ = c.Close()
	})
	p.ok(c.SetDeadline(time.Now().Add(patience)))
	p.out, p.in = json.NewEncoder(c), json.NewDecoder(c)
	if other := swap(p, t.Name()); other != t.Name() {
		t.Fatalf("the other side is at %s", other)
	}
	return p
}

// bothWays runs a test with each side in the lead, over IPv4 and, if ipv6 is set, IPv6.
func bothWays(t *testing.T, ipv6 bool, test func(*peer)) {
	for family, name := range []string{"IPv4", "IPv6"} {
		for _, leader := range []string{"host", "guest"} {
			if family == 0 || ipv6 {
				t.Run(name+"/"+leader, func(t *testing.T) {
					p := meet(t, family)
					p.leads = side == leader
					test(p)
					p.sync() // nothing closes while the other side needs it
				})
			}
		}
	}
}

func (p *peer) ok(err error) {
	if err != nil {
		p.Helper()
		p.Fatal(err)
	}
}

func (p *peer) is(err, want error) {
	if !errors.Is(err, want) {
		p.Helper()
		p.Fatalf("got %v, want %v", err, want)
	}
}

func (p *peer) same(what string, got, want []byte) {
	if !bytes.Equal(got, want) {
		p.Helper()
		p.Fatalf("%s: got %d bytes that differ from the %d expected", what, len(got), len(want))
	}
}

// swap trades a value with the other side.
func swap[T any](p *peer, mine T) (theirs T) {
	p.Helper()
	p.ok(p.out.Encode(mine))
	if err := p.in.Decode(&theirs); err != nil {
		p.Fatalf("the other side has failed: %v", err)
	}
	return theirs
}

func (p *peer) sync() {
	p.Helper()
	swap(p, 0)
}

func device() string {
	if guest {
		return "rxe0"
	}
	return v.Software
}

// open opens this side's device. The options are for the software adapter.
func (p *peer) open(o v.Options) {
	if guest {
		o = v.Options{}
	}
	dev, err := v.OpenWith(device(), o)
	p.ok(err)
	p.Cleanup(func() { p.ok(dev.Close()) })
	p.pd, err = dev.NewPD()
	p.ok(err)
}

// pattern gives both sides the same bytes for the same seed.
func pattern(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(n), byte(n >> 8)}).Read(b)
	return b
}

const everything = v.RemoteWrite | v.RemoteRead | v.RemoteAtomic | v.WindowBind

func (p *peer) region(data []byte) *v.Region {
	m, err := p.pd.Register(data, everything)
	p.ok(err)
	return m
}
