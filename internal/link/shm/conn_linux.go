package shm

import (
	"errors"
	"io"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link/events"
)

// A message is what a ring's writer and reader tell each other over their socket.
// The reader only ever sends opBell.
type message struct{ op, arg uint64 }

const messageBytes = 16

const (
	opHello   = iota + 1 // arg: the sender's device number; with the ring's memfd
	opBell               // look at the ring
	opSegment            // arg: a new segment's ID; with its memfd
	opForget             // arg: a segment's ID
)

// ErrForeign says that a device number is held by a process of another user.
var ErrForeign = errors.New("the process belongs to another user")

var errBadMessage = errors.New("malformed control message")

// A conn is the socket beside one ring. It never blocks, and is safe to use after close.
type conn struct {
	mu    sync.RWMutex
	fd    int
	pid   int32 // zero if the process is in a PID namespace that this one cannot see
	watch *events.Watch
}

// newConn takes over a connected socket, provided that its other end is this user's.
func newConn(fd int) (*conn, error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err == nil && int(cred.Uid) != os.Geteuid() {
		err = ErrForeign
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	// Descriptors in flight count against the user's limit, so a stopped peer
	// must not be able to hold many.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 16<<10)
	return &conn{fd: fd, pid: cred.Pid}, nil
}

func dial(name string) (*conn, error) {
	fd, err := newSocket(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, err
	}
	if err = unix.Connect(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("connect", err)
	}
	return newConn(fd)
}

// watchWith has ready called whenever there is something to receive.
func (c *conn) watchWith(set *events.Set, ready func()) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != nil {
		c.watch.Remove()
	}
	c.watch, err = set.Add(c.fd, ready)
	return err
}

// call is sendmsg or recvmsg without waiting. Unlike those of package unix it
// allocates nothing, since doorbells are on the data path.
func (c *conn) call(trap uintptr, m *message, control []byte, flags uintptr) (n int, got unix.Msghdr, errno unix.Errno) {
	data := unix.Iovec{Base: (*byte)(unsafe.Pointer(m)), Len: messageBytes}
	h := unix.Msghdr{Iov: &data, Iovlen: 1, Control: unsafe.SliceData(control)}
	h.SetControllen(len(control))
	c.mu.RLock()
	defer c.mu.RUnlock()
	r, _, errno := unix.Syscall(trap, uintptr(c.fd), uintptr(unsafe.Pointer(&h)), flags|unix.MSG_DONTWAIT)
	return int(r), unix.Msghdr{Controllen: h.Controllen, Flags: h.Flags}, errno
}

// send sends m, and the descriptor file unless it is negative.
func (c *conn) send(m message, file int) error {
	var rights []byte
	if file >= 0 {
		rights = unix.UnixRights(file)
	}
	if _, _, errno := c.call(unix.SYS_SENDMSG, &m, rights, unix.MSG_NOSIGNAL); errno != 0 {
		return os.NewSyscallError("sendmsg", errno)
	}
	return nil
}

// bell needs no second try: if the socket is full, its reader has cause to wake.
func (c *conn) bell() {
	_, _, _ = c.call(unix.SYS_SENDMSG, &message{op: opBell}, nil, unix.MSG_NOSIGNAL)
}

// receive returns the next message and its descriptor or -1. The error is
// unix.EAGAIN if none has come, and anything else ends the connection.
func (c *conn) receive() (m message, file int, err error) {
	var control [unix.SizeofCmsghdr + 8]byte
	n, got, errno := c.call(unix.SYS_RECVMSG, &m, control[:], unix.MSG_CMSG_CLOEXEC)
	if errno == unix.ECONNRESET {
		// A reset is reported once, ahead of the messages that came before it.
		n, got, errno = c.call(unix.SYS_RECVMSG, &m, control[:], unix.MSG_CMSG_CLOEXEC)
	}
	if errno != 0 {
		return message{}, -1, errno
	}
	if file = -1; got.Controllen > 0 {
		kept := control // only this copy goes to the heap
		file = firstFile(kept[:got.Controllen])
	}
	switch {
	case n == messageBytes && got.Flags&unix.MSG_TRUNC == 0:
		return m, file, nil
	case n == 0:
		err = io.EOF
	default:
		err = errBadMessage
	}
	closeFile(file)
	return message{}, -1, err
}

// firstFile returns the first descriptor in control data, or -1, and closes the others.
func firstFile(control []byte) int {
	first := -1
	messages, _ := unix.ParseSocketControlMessage(control)
	for i := range messages {
		files, _ := unix.ParseUnixRights(&messages[i])
		for _, file := range files {
			if first < 0 {
				first = file
			} else {
				closeFile(file)
			}
		}
	}
	return first
}

func closeFile(fd int) {
	if fd >= 0 {
		_ = unix.Close(fd)
	}
}

// hungUp reports whether either end has closed or cut the connection.
func (c *conn) hungUp() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	fds := []unix.PollFd{{Fd: int32(c.fd), Events: unix.POLLRDHUP}}
	for {
		if n, err := unix.Poll(fds, 0); !errors.Is(err, unix.EINTR) {
			return c.fd < 0 || n > 0
		}
	}
}

// cut makes both ends see a hang-up, even if a forked child holds the socket too.
func (c *conn) cut() {
	c.mu.RLock()
	defer c.mu.RUnlock()
	_ = unix.Shutdown(c.fd, unix.SHUT_RDWR)
}

func (c *conn) close() {
	c.cut()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != nil {
		c.watch.Remove()
	}
	closeFile(c.fd)
	c.fd = -1
}
