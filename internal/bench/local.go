package bench

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena"
)

// LinkSelf is the link between two QPs of one device, in one process.
const LinkSelf = "self"

// A Setup says how to open the device for one side.
type Setup struct {
	Device string
	Link   string // shm, udp or self, or empty to leave it to the device
	// Addr, if set, is the software adapter's only address.
	Addr netip.Addr
	// Active is the most QPs that will be busy at once on pooled memory.
	Active int
}

const (
	// A short age keeps the pool to the QPs that are busy, and the limit holds it there.
	poolAge   = time.Millisecond
	poolMax   = 64 << 20
	poolPerQP = 64 << 10
)

// Open opens the device. A link other than self asks for the software adapter.
func (s Setup) Open() (*verbena.Device, error) {
	options := verbena.Options{Pool: verbena.PoolConfig{Age: poolAge, Max: max(poolMax, s.Active*poolPerQP)}}
	if s.Addr.IsValid() {
		options.Addrs = []netip.Addr{s.Addr}
	}
	if s.Link != "" && s.Link != LinkSelf {
		options.Link = verbena.Link(s.Link)
		return verbena.OpenWith(s.Device, options)
	}
	// Only an open device tells whether it is the software adapter, which alone takes options.
	dev, err := verbena.Open(s.Device)
	if err != nil || !dev.Attrs().Software {
		return dev, err
	}
	dev.Close()
	return verbena.OpenWith(verbena.Software, options)
}

// Loopback returns an address whose RoCE port is unlikely to be anyone else's.
func Loopback() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(254)), byte(rand.IntN(256)), byte(1 + rand.IntN(254))})
}

// Local starts a server on this host and connects to it. On the link self the
// server is a goroutine. Otherwise it is the process that command makes, which
// must call [ServeParent] with the arguments that command was given.
func Local(ctx context.Context, s Setup, command func(Setup) *exec.Cmd) (*Client, error) {
	s.Addr = Loopback()
	dev, err := s.Open()
	if err != nil {
		return nil, err
	}
	start := func() (string, func() error, error) { return serveHere(dev) }
	if s.Link != LinkSelf {
		s.Device, s.Addr = dev.Name(), Loopback()
		start = func() (string, func() error, error) { return spawn(command(s)) }
	}
	address, stop, err := start()
	if err != nil {
		dev.Close()
		return nil, err
	}
	c, err := Dial(ctx, dev, address)
	finish := func() error { return errors.Join(stop(), dev.Close()) }
	if err != nil {
		_ = finish()
		return nil, err
	}
	c.wait = finish
	return c, nil
}

// listenLocally listens on a free port, and returns the address to dial.
func listenLocally(dev *verbena.Device) (*Server, string, error) {
	s, err := Listen(dev, ":0")
	if err != nil {
		return nil, "", err
	}
	address := fmt.Sprintf(":%d", s.Addr().Port())
	if gids, _ := dev.GIDs(1); dev.Attrs().Software && len(gids) > 0 {
		address = netip.AddrPortFrom(gids[0].Addr, s.Addr().Port()).String()
	}
	return s, address, nil
}

func serveHere(dev *verbena.Device) (address string, stop func() error, err error) {
	s, address, err := listenLocally(dev)
	if err != nil {
		return "", nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The client hears of any failure.
		_ = s.Serve(ctx)
	}()
	return address, func() error { cancel(); <-done; return nil }, nil
}

// spawn starts a child, which lives until its standard input ends. That holds however this process dies.
func spawn(cmd *exec.Cmd) (address string, stop func() error, err error) {
	cmd.Stderr = os.Stderr
	life, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err = cmp.Or(inErr, outErr); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return "", nil, fmt.Errorf("start the second process: %w", err)
	}
	stop = func() error {
		life.Close()
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("the second process: %w", err)
		}
		return nil
	}
	if address, err = bufio.NewReader(out).ReadString('\n'); err != nil {
		return "", nil, cmp.Or(stop(), err)
	}
	return strings.TrimSpace(address), stop, nil
}

// ServeParent is the work of the second process of [Local]. It writes its
// address to out, and returns when in ends, even if it is in the middle of a round.
func ServeParent(s Setup, in io.Reader, out io.Writer) error {
	dev, err := s.Open()
	if err != nil {
		return err
	}
	server, address, err := listenLocally(dev)
	if err != nil {
		return err
	}
	if _, err := fmt.Fprintln(out, address); err != nil {
		return err
	}
	// The parent hears of any failure, and reports it.
	go func() { _ = server.Serve(context.Background()) }()
	_, err = io.Copy(io.Discard, in)
	return err
}
