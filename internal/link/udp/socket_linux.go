package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/cache"
	"github.com/verbena-rdma/verbena/internal/roce"
)

const (
	// The kernel doubles these, after capping them for a process without privilege.
	receiveBuffer = 16 << 20
	sendBuffer    = 1 << 20

	ect0, ecnMask = 2, 3 // both bits set is the congestion mark

	loopbackIndex = 1 // in every network namespace
	closedBit     = 1 << 30
)

// A Socket is port 4791 of one address. It is safe for concurrent use.
type Socket struct {
	fd      int
	addr    netip.Addr
	ifindex int // 0 if no interface has the address
	gso     bool
	wake    func()
	// users counts the system calls on fd, plus closedBit, so that none can reach
	// another file that has been given the same number.
	users atomic.Int32

	paths   cache.Map[netip.Addr, *path]
	batches batchPool
	stalled stalledPaths

	// failed says that the error queue may hold something; draining, that it is
	// being read.
	failed, draining atomic.Bool
	rx               receiver
}

// Open binds port 4791 of an address. The processes of one user can all do so,
// and the kernel then gives each packet to one of them. If anything else has the
// port, the error matches link.ErrInUse.
func Open(cfg Config) (*Socket, error) { return open(cfg, cfg.Addr.Unmap()) }

// Join returns a socket that receives a multicast group's packets, from the
// interface of cfg.Addr only, until it is closed. To send to the group, use a
// Path of the socket from Open.
func Join(cfg Config, group netip.Addr) (*Socket, error) {
	group = group.Unmap().WithZone("")
	if !group.IsMulticast() || group.Is4() != cfg.Addr.Unmap().Is4() {
		return nil, fmt.Errorf("%v cannot join %v: not a multicast group of its family", cfg.Addr, group)
	}
	return open(cfg, group)
}

func open(cfg Config, bind netip.Addr) (*Socket, error) {
	local := cfg.Addr.Unmap()
	if !local.IsValid() || local.IsUnspecified() || local.IsMulticast() {
		return nil, fmt.Errorf("%v is not the address of an interface", local)
	}
	s := &Socket{addr: bind, wake: cfg.Wake}
	if s.wake == nil {
		s.wake = func() {}
	}
	var err error
	if s.ifindex, err = interfaceOf(local, cfg.Interface); err != nil {
		return nil, fmt.Errorf("find the interface of %v: %w", local, err)
	}
	if s.fd, err = s.newFD(); err == nil {
		if err = s.bind(cfg); err != nil {
			unix.Close(s.fd)
		}
	}
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("%w: UDP port %d of %v is held by another program, another user or the kernel's rxe "+
			"(to use an rxe device, open it with package nic)", link.ErrInUse, roce.Port, bind)
	} else if err != nil {
		return nil, fmt.Errorf("open UDP port %d of %v: %w", roce.Port, bind, err)
	}
	s.rx.init(bind)
	return s, nil
}

func interfaceOf(addr netip.Addr, name string) (int, error) {
	if addr.IsLoopback() {
		return loopbackIndex, nil
	}
	if name == "" {
		name = addr.Zone()
	}
	all, err := net.Interfaces()
	if err != nil {
		return 0, err
	}
	for _, ifi := range all {
		if name != "" {
			if name == ifi.Name || name == fmt.Sprint(ifi.Index) {
				return ifi.Index, nil
			}
			continue
		}
		addrs, _ := ifi.Addrs() // one that has just gone has none
		for _, a := range addrs {
			if n, ok := a.(*net.IPNet); ok && n.IP.Equal(addr.AsSlice()) {
				return ifi.Index, nil
			}
		}
	}
	if name != "" {
		return 0, fmt.Errorf("no interface is called %q", name)
	}
	return 0, nil
}

// pick returns the constant for the socket's family.
func (s *Socket) pick(v4, v6 int) int {
	if s.addr.Is4() {
		return v4
	}
	return v6
}

func (s *Socket) ipLevel() int { return s.pick(unix.SOL_IP, unix.SOL_IPV6) }

func (s *Socket) sockaddr(addr netip.Addr, port int) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
	}
	// The kernel ignores the zone of an address that needs none.
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: port, ZoneId: uint32(s.ifindex)}
}

// newFD returns an unbound socket whose multicast stays on s's interface.
func (s *Socket) newFD() (int, error) {
	fd, err := unix.Socket(s.pick(unix.AF_INET, unix.AF_INET6), unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	if s.addr.Is4() {
		err = unix.SetsockoptIPMreqn(fd, unix.SOL_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Ifindex: int32(s.ifindex)})
	} else {
		err = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_MULTICAST_IF, s.ifindex)
	}
	if err != nil {
		unix.Close(fd)
		return -1, fmt.Errorf("set the multicast interface: %w", err)
	}
	return fd, nil
}

func (s *Socket) bind(cfg Config) error {
	set := func(level, option, value int) error { return unix.SetsockoptInt(s.fd, level, option, value) }
	ip := s.ipLevel()
	if err := set(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1); err != nil {
		return fmt.Errorf("set SO_REUSEPORT: %w", err)
	}
	if err := set(ip, s.pick(unix.IP_MTU_DISCOVER, unix.IPV6_MTU_DISCOVER), unix.IP_PMTUDISC_DO); err != nil {
		return fmt.Errorf("set IP_PMTUDISC_DO: %w", err)
	}

	// The link works without the rest, which sandboxes may refuse.
	_ = set(ip, s.pick(unix.IP_TOS, unix.IPV6_TCLASS), ect0)
	_ = set(ip, s.pick(unix.IP_RECVTOS, unix.IPV6_RECVTCLASS), 1)
	_ = set(ip, s.pick(unix.IP_RECVERR, unix.IPV6_RECVERR), 1)
	_ = set(ip, s.pick(unix.IP_MULTICAST_ALL, unix.IPV6_MULTICAST_ALL), 0)
	_ = set(unix.SOL_SOCKET, unix.SO_SNDBUF, sendBuffer)
	if set(unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, receiveBuffer) != nil {
		_ = set(unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer)
	}
	if s.addr.Is6() {
		_ = set(unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1) // rxe and adapters send no checksum
	}
	if !cfg.NoGRO {
		_ = set(unix.SOL_UDP, unix.UDP_GRO, 1)
	}
	// A kernel without GSO would ignore the control message, not refuse it.
	s.gso = !cfg.NoGSO && set(unix.SOL_UDP, unix.UDP_SEGMENT, 0) == nil

	if s.addr.IsMulticast() {
		if err := s.join(); err != nil {
			return fmt.Errorf("join the group: %w", err)
		}
	}
	return os.NewSyscallError("bind", unix.Bind(s.fd, s.sockaddr(s.addr, roce.Port)))
}

func (s *Socket) join() error {
	if s.ifindex == 0 {
		return unix.ENODEV
	}
	// Other users may be members too.
	if err := unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
		return err
	}
	if s.addr.Is4() {
		req := unix.IPMreqn{Multiaddr: s.addr.As4(), Ifindex: int32(s.ifindex)}
		return unix.SetsockoptIPMreqn(s.fd, unix.SOL_IP, unix.IP_ADD_MEMBERSHIP, &req)
	}
	// IPv6 does not filter by the interface of the membership. Before Linux 5.7
	// this needs privilege.
	_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, s.ifindex)
	req := unix.IPv6Mreq{Multiaddr: s.addr.As16(), Interface: uint32(s.ifindex)}
	return unix.SetsockoptIPv6Mreq(s.fd, unix.SOL_IPV6, unix.IPV6_JOIN_GROUP, &req)
}

// FD returns the descriptor, which is valid until Close.
func (s *Socket) FD() int { return s.fd }

// Addr returns the address or the group that the socket is bound to.
func (s *Socket) Addr() netip.Addr { return s.addr }

// Path returns the path to a host or a multicast group. If the kernel has no
// route there from this address, the error matches link.ErrNoRoute.
func (s *Socket) Path(remote netip.Addr) (link.Path, error) {
	remote = remote.Unmap().WithZone("")
	if p, ok := s.paths.Get(remote); ok {
		return p, nil
	}
	mtu, err := s.routeMTU(remote)
	if err != nil {
		return nil, err
	}
	return s.paths.Add(remote, newPath(s, remote, roce.PathMTU(mtu, remote.Is6()))), nil
}

// ForgetRoutes makes Path ask the kernel again. Existing paths go on working.
func (s *Socket) ForgetRoutes() { s.paths.DeleteFunc(func(netip.Addr, *path) bool { return true }) }

// routeMTU connects a socket of its own, which sends nothing, to learn the MTU.
func (s *Socket) routeMTU(remote netip.Addr) (int, error) {
	noRoute := func(cause error) error {
		return fmt.Errorf("%w from %v to %v: %w", link.ErrNoRoute, s.addr, remote, cause)
	}
	switch {
	case !remote.IsValid() || remote.IsUnspecified() || remote.Is4() != s.addr.Is4() || s.addr.IsMulticast():
		return 0, noRoute(unix.EINVAL)
	case remote.IsMulticast() && s.ifindex == 0:
		return 0, noRoute(unix.ENODEV)
	}
	fd, err := s.newFD()
	if err != nil {
		return 0, fmt.Errorf("look up the route to %v: %w", remote, err)
	}
	defer unix.Close(fd)
	if err = unix.Bind(fd, s.sockaddr(s.addr, 0)); err == nil {
		err = unix.Connect(fd, s.sockaddr(remote, roce.Port))
	}
	if err != nil {
		return 0, noRoute(err)
	}
	mtu, err := unix.GetsockoptInt(fd, s.ipLevel(), s.pick(unix.IP_MTU, unix.IPV6_MTU))
	if err != nil {
		const ethernetMTU = 1500 // for sandboxes that do not tell
		mtu = ethernetMTU
	}
	return mtu, nil
}

// Close releases the port. From then on paths lose their packets and Poll finds
// none. It may be called twice, and from a Receiver.
func (s *Socket) Close() error {
	if s.users.Or(closedBit)&closedBit != 0 {
		return nil
	}
	for s.users.Load() != closedBit {
		runtime.Gosched()
	}
	return os.NewSyscallError("close", unix.Close(s.fd))
}
