package shm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
)

// MaxDevices is how many devices a user can have open in one network namespace.
const MaxDevices = 1024

// Names is a device's view of the host's directory, which is nothing but the
// abstract Unix sockets that devices have bound. The kernel answers every
// question, so a stopped process holds up nobody and a dead one leaves nothing.
//
// Each device has a number, the lowest that was free. It marks a topic by binding
// "topic/number", and others find it by trying the numbers in turn. Any user can
// bind any name, so a mark is only a hint until Node.Reach has checked its owner.
type Names struct {
	prefix string
	number int

	mu    sync.Mutex
	probe int // -1 once closed
	held  map[*Name]struct{}
	hints map[string]int // who last had a topic
}

// A Name is held until it is released or its device is closed.
type Name struct {
	names *Names
	fds   []int
}

// A Scope says among whom a claim is exclusive.
type Scope bool

// The scopes.
const (
	PerUser Scope = false
	PerHost Scope = true
)

func newNames() (*Names, error) {
	probe, err := newSocket(unix.SOCK_DGRAM)
	if err != nil {
		return nil, err
	}
	prefix := "@verbena/" + version + "/" + strconv.Itoa(os.Geteuid()) + "/"
	return &Names{prefix: prefix, probe: probe, held: map[*Name]struct{}{}, hints: map[string]int{}}, nil
}

func (d *Names) markName(topic string, number int) string {
	return d.prefix + topic + "/" + strconv.Itoa(number)
}

func (d *Names) claimName(topic string, scope Scope) string {
	if scope == PerHost {
		return "@verbena/" + topic
	}
	return d.prefix + topic
}

// Mark tells other devices that this one has to do with a topic.
func (d *Names) Mark(topic string) (*Name, error) {
	return d.hold(false, d.markName(topic, d.number))
}

// Claim is Mark for a topic that only one device can have. Others get link.ErrInUse.
func (d *Names) Claim(topic string, scope Scope) (*Name, error) {
	return d.hold(false, d.claimName(topic, scope), d.markName(topic, d.number))
}

// Subscribe is Mark for a device that wants to hear of Notify.
func (d *Names) Subscribe(topic string) (*Name, error) {
	return d.hold(true, d.markName(topic, d.number))
}

func (d *Names) hold(receive bool, names ...string) (*Name, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.probe < 0 {
		return nil, ErrClosed
	}
	n := &Name{names: d}
	for _, name := range names {
		fd, err := bindSocket(unix.SOCK_DGRAM, name)
		if err != nil {
			n.close()
			return nil, err
		}
		if !receive {
			_ = unix.Shutdown(fd, unix.SHUT_RD)
		}
		n.fds = append(n.fds, fd)
	}
	d.held[n] = struct{}{}
	return n, nil
}

// Release gives the name up. It may be called twice, and on nil.
func (n *Name) Release() {
	if n == nil {
		return
	}
	n.names.mu.Lock()
	defer n.names.mu.Unlock()
	n.close()
}

func (n *Name) close() {
	for _, fd := range slices.Backward(n.fds) {
		_ = unix.Close(fd)
	}
	n.fds = nil
	delete(n.names.held, n)
}

// Notified reports whether a subscription has had a Notify since the last call.
func (n *Name) Notified() (yes bool) {
	n.names.mu.Lock()
	defer n.names.mu.Unlock()
	var b [1]byte
	for i := 0; i < 64 && n.fds != nil; i++ {
		if _, err := unix.Read(n.fds[0], b[:]); err != nil {
			break
		}
		yes = true
	}
	return yes
}

// Notify reaches every subscriber to a topic before it returns.
func (d *Names) Notify(topic string) error {
	for _, number := range d.Marked(topic) {
		// Unread notices count against the socket that sent them, so each has its own.
		fd, err := newSocket(unix.SOCK_DGRAM)
		if err != nil {
			return err
		}
		// A subscriber with a full queue has notice enough.
		_ = unix.Sendto(fd, []byte{0}, unix.MSG_NOSIGNAL, &unix.SockaddrUnix{Name: d.markName(topic, number)})
		_ = unix.Close(fd)
	}
	return nil
}

func (d *Names) exists(name string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return unix.Connect(d.probe, &unix.SockaddrUnix{Name: name}) == nil
}

// Has reports whether a device has marked a topic.
func (d *Names) Has(topic string, number int) bool { return d.exists(d.markName(topic, number)) }

// Marked returns the devices that have marked a topic. It costs a system call for
// each of MaxDevices.
func (d *Names) Marked(topic string) (numbers []int) {
	for number := range MaxDevices {
		if d.Has(topic, number) {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

// AnyMarked reports whether Marked would return a device, and is quick if so.
func (d *Names) AnyMarked(topic string) bool {
	_, ok := d.first(topic)
	return ok
}

// Claimed reports whether anybody has claimed a topic.
func (d *Names) Claimed(topic string, scope Scope) bool { return d.exists(d.claimName(topic, scope)) }

// Owner returns the device that has claimed a topic, if it is this user's.
func (d *Names) Owner(topic string, scope Scope) (number int, ok bool) {
	if !d.Claimed(topic, scope) {
		return 0, false
	}
	return d.first(topic)
}

func (d *Names) first(topic string) (number int, ok bool) {
	d.mu.Lock()
	hint := d.hints[topic]
	d.mu.Unlock()
	if d.Has(topic, hint) {
		return hint, true
	}
	for number := range MaxDevices {
		if d.Has(topic, number) {
			d.mu.Lock()
			defer d.mu.Unlock()
			if len(d.hints) >= 4*MaxDevices {
				clear(d.hints)
			}
			d.hints[topic] = number
			return number, true
		}
	}
	return 0, false
}

// List returns every name of this user, split at its slashes. It needs /proc, and
// may miss a name while others come and go.
func (d *Names) List() ([][]string, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	var names [][]string
	for row := range strings.Lines(string(table)) {
		if _, name, ok := strings.Cut(row, " "+d.prefix); ok {
			names = append(names, strings.Split(strings.TrimSpace(name), "/"))
		}
	}
	return names, err
}

func (d *Names) releaseAll() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for n := range d.held {
		n.close()
	}
	_ = unix.Close(d.probe)
	d.probe = -1
}

func newSocket(typ int) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, typ|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, os.NewSyscallError("socket", err)
}

func bindSocket(typ int, name string) (int, error) {
	fd, err := newSocket(typ)
	if err != nil {
		return -1, err
	}
	if err = unix.Bind(fd, &unix.SockaddrUnix{Name: name}); err == nil {
		return fd, nil
	}
	_ = unix.Close(fd)
	if errors.Is(err, unix.EADDRINUSE) {
		return -1, link.ErrInUse
	}
	return -1, fmt.Errorf("binding the Unix socket %s: %w", name, err)
}
