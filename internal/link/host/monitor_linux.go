package host

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link/events"
)

// A monitor hears from the kernel when addresses or links change.
type monitor struct {
	mu    sync.Mutex
	fd    int
	watch *events.Watch
}

func newMonitor(set *events.Set, changed func()) (*monitor, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	m := &monitor{fd: fd}
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR})
	if err == nil {
		m.watch, err = set.Add(fd, func() {
			if m.drain() {
				changed()
			}
		})
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return m, nil
}

// drain discards the notices, since the table is read afresh, and reports whether
// there were any.
func (m *monitor) drain() (found bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var b [1]byte
	for range 256 {
		if _, err := unix.Read(m.fd, b[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			break
		}
		found = true
	}
	return found
}

func (m *monitor) close() {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.watch.Remove()
	_ = unix.Close(m.fd)
	m.fd = -1
}
