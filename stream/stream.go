// Package stream is a [net.Conn] and a [net.Listener] over RDMA. It runs on the
// software adapter and on real adapters, and carries whatever TCP would: HTTP,
// TLS, gRPC.
//
// A Read returns [io.EOF] only after the peer's Close or CloseWrite. If the peer
// is killed or the link is cut, Read returns what had arrived and then an error,
// within 15 seconds, also on an idle connection.
//
// Other errors are [*net.OpError] values, which match the causes in package
// verbena with [errors.Is]. The addresses of a Conn and a Listener are
// [*net.TCPAddr] values, although their ports are those of the RDMA connection manager.
package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena"
)

var (
	// ErrHandshake says that the peer is not a stream, or speaks another version.
	ErrHandshake = errors.New("stream handshake failed")
	// ErrProtocol says that the peer broke the stream protocol, which ends the connection.
	ErrProtocol = errors.New("peer broke the stream protocol")
)

// Sizes of a window.
const (
	minWindow      = 4 << 10
	maxWindow      = 1 << 30
	softwareWindow = 2 << 20
	adapterWindow  = 128 << 10 // locked memory is often limited to 8 MiB
)

// Config says how to make streams. The zero value is what [Dial] and [Listen] use.
type Config struct {
	// PD holds the streams' queues and memory, and closing it aborts them. If it
	// is nil they use the default device, as verbena.Open("") picks it, which
	// stays open for as long as a stream or a listener uses it.
	PD *verbena.PD
	// Window is how many bytes may be written and not yet read, from 4 KiB to
	// 1 GiB. The smaller side's is used, and a stream registers twice its own. By
	// default it is 2 MiB on the software adapter and 128 KiB on a real one.
	Window int

	// keepAlive lets tests put off the probes, which would hide a lost wake-up.
	keepAlive time.Duration
}

// Dial connects to the stream listener at host:port, on the default device.
func Dial(ctx context.Context, address string) (*Conn, error) { return Config{}.Dial(ctx, address) }

// Listen listens at host:port on the default device. With no host it listens on
// all of the device's addresses, and with port 0 on a free port.
func Listen(address string) (*Listener, error) { return Config{}.Listen(address) }

// Dial is like the function [Dial]. Once it has returned, ctx has no effect.
func (cfg Config) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := cfg.connect(ctx, dialer, func(cc *verbena.ConnConfig, pd *verbena.PD) (*verbena.Conn, error) {
		return pd.Dial(ctx, address, cc)
	})
	if rej, ok := errors.AsType[*verbena.RejectError](err); ok {
		err = cmp.Or(otherVersion(rej.Data), err)
	}
	if err != nil {
		return nil, opError("dial", nil, typedAddr(address), err)
	}
	return c, nil
}

// DialContext is Dial in the shape that net/http and others ask for. It ignores the network.
func (cfg Config) DialContext(ctx context.Context, _, address string) (net.Conn, error) {
	return netConn(cfg.Dial(ctx, address))
}

func netConn(c *Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}

// acquire returns cfg with its defaults, and the function that lets go of its PD.
func (cfg Config) acquire() (_ Config, release func(), err error) {
	if cfg.Window != 0 && (cfg.Window < minWindow || cfg.Window > maxWindow) {
		return cfg, nil, fmt.Errorf("%w: Config.Window is %d, not from 4 KiB to 1 GiB", verbena.ErrInvalid, cfg.Window)
	}
	release = func() {}
	if cfg.PD == nil {
		if cfg.PD, err = shared.acquire(); err != nil {
			return cfg, nil, err
		}
		release = sync.OnceFunc(shared.release)
	}
	if cfg.PD.Device().Attrs().Software {
		cfg.Window = cmp.Or(cfg.Window, softwareWindow)
	}
	cfg.Window = cmp.Or(cfg.Window, adapterWindow)
	return cfg, release, nil
}

// shared is the default device.
var shared sharedDevice

type sharedDevice struct {
	mu    sync.Mutex
	pd    *verbena.PD
	users int
}

func (s *sharedDevice) acquire() (*verbena.PD, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		dev, err := verbena.Open("")
		if err != nil {
			return nil, err
		}
		if s.pd, err = dev.NewPD(); err != nil {
			return nil, errors.Join(err, dev.Close())
		}
	}
	s.users++
	return s.pd, nil
}

func (s *sharedDevice) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users--; s.users == 0 {
		_ = s.pd.Device().Close() // its last user has been told all that concerns it
		s.pd = nil
	}
}
