package udp

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/roce"
)

// This file has the system calls of the data path. None can block, so they
// bypass the scheduler.

var native = binary.NativeEndian

// A message is a struct mmsghdr.
type message struct {
	unix.Msghdr
	n uint32
}

func (m *message) set(name *rawAddr, data *unix.Iovec, control []byte) {
	m.Name, m.Namelen, m.Iov, m.Iovlen = &name[0], uint32(len(name)), data, 1
	m.Control = unsafe.SliceData(control)
	m.SetControllen(len(control))
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

// A rawAddr is a struct sockaddr_in6, or a sockaddr_in and zeros.
type rawAddr [unix.SizeofSockaddrInet6]byte

func rawAddrOf(addr netip.Addr, ifindex int) (a rawAddr) {
	binary.BigEndian.PutUint16(a[2:], roce.Port)
	if addr.Is4() {
		native.PutUint16(a[:], unix.AF_INET)
		copy(a[4:], addr.AsSlice())
	} else {
		native.PutUint16(a[:], unix.AF_INET6)
		copy(a[8:], addr.AsSlice())
		native.PutUint32(a[24:], uint32(ifindex))
	}
	return a
}

func (a *rawAddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(a[2:])
	if native.Uint16(a[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(a[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(a[8:])), port)
}

// A segmentControl is the control message that asks for GSO.
type segmentControl struct {
	header unix.Cmsghdr
	size   uint16
}

func (c *segmentControl) set(size int) []byte {
	c.header.Level, c.header.Type, c.size = unix.SOL_UDP, unix.UDP_SEGMENT, uint16(size)
	c.header.SetLen(unix.CmsgLen(2))
	return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c))
}

// A controlBuffer takes the control messages of one datagram or error.
type controlBuffer struct {
	_ [0]unix.Cmsghdr // for alignment
	b [128]byte
}

// nextControl splits off the first of the kernel's control messages.
func nextControl(b []byte) (level, typ int, data, rest []byte) {
	h := (*unix.Cmsghdr)(unsafe.Pointer(&b[0]))
	end := min(max(int(h.Len), unix.SizeofCmsghdr), len(b))
	data = b[unix.SizeofCmsghdr:end]
	return int(h.Level), int(h.Type), data, b[min(unix.CmsgSpace(len(data)), len(b)):]
}

// enter reports whether the descriptor is open, and keeps it so until leave.
func (s *Socket) enter() bool {
	if s.users.Add(1)&closedBit != 0 {
		s.leave()
		return false
	}
	return true
}

func (s *Socket) leave() { s.users.Add(-1) }

// mmsg calls sendmmsg or recvmmsg.
func (s *Socket) mmsg(trap uintptr, m []message, flags uintptr) (int, unix.Errno) {
	if !s.enter() {
		return 0, unix.EBADF
	}
	n, _, errno := unix.RawSyscall6(trap, uintptr(s.fd), uintptr(unsafe.Pointer(&m[0])), uintptr(len(m)), flags|unix.MSG_DONTWAIT, 0, 0)
	s.leave()
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// receive fills some of m. For one message, recvmsg is the faster call.
func (s *Socket) receive(m []message, flags uintptr) (int, unix.Errno) {
	if len(m) > 1 {
		return s.mmsg(unix.SYS_RECVMMSG, m, flags)
	}
	if !s.enter() {
		return 0, unix.EBADF
	}
	n, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&m[0])), flags|unix.MSG_DONTWAIT)
	s.leave()
	if errno != 0 {
		return 0, errno
	}
	m[0].n = uint32(n)
	return 1, 0
}

func (s *Socket) sendto(b []byte, to *rawAddr) unix.Errno {
	if !s.enter() {
		return unix.EBADF
	}
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		unix.MSG_DONTWAIT, uintptr(unsafe.Pointer(to)), uintptr(len(to)))
	s.leave()
	return errno
}
