package stat

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// patience bounds each side's wait for the other.
	patience      = 2 * time.Second
	maxReportSize = 4 << 20
	maxAsking     = 32
)

func namePrefix() string { return fmt.Sprintf("@verbena-stat/1/%d/", os.Geteuid()) }

// Serve answers for d until stop is called. While nobody asks, it costs one
// descriptor and one goroutine asleep in Go's poller.
func Serve(d Device) (stop func(), err error) {
	name := fmt.Sprintf("%s%016x", namePrefix(), rand.Uint64())
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			c, err := l.AcceptUnix()
			if err == nil {
				answer(ctx, c, d)
				continue
			}
			// Most likely the process is out of descriptors, which may pass.
			select {
			case <-ctx.Done():
			case <-time.After(patience / 4):
			}
		}
	})
	return func() {
		cancel()
		_ = l.Close()
		running.Wait()
	}, nil
}

func answer(ctx context.Context, c *net.UnixConn, d Device) {
	defer c.Close()
	if _, ours := peer(c); !ours {
		return
	}
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	r := report(d)
	_ = c.SetWriteDeadline(time.Now().Add(patience))
	_ = json.NewEncoder(c).Encode(r) // a reader that left is its own business
}

// peer returns the process at the other end, and whether it is this user's.
func peer(c *net.UnixConn) (pid int, ours bool) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, false
	}
	_ = raw.Control(func(fd uintptr) {
		if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid, ours = int(cred.Pid), int(cred.Uid) == os.Geteuid()
		}
	})
	return pid, ours
}

// ReadAll returns a report of each device that this user has open in this
// network namespace, in order of process ID.
func ReadAll(ctx context.Context) ([]Report, error) {
	ids, err := find()
	if err != nil {
		return nil, fmt.Errorf("looking for devices: %w", err)
	}
	return read(ctx, ids)
}

func read(ctx context.Context, ids []string) ([]Report, error) {
	var (
		mu      sync.Mutex
		reports []Report
		asking  sync.WaitGroup
		room    = make(chan struct{}, maxAsking)
	)
	for _, id := range ids {
		room <- struct{}{}
		asking.Go(func() {
			defer func() { <-room }()
			if r, ok := ask(ctx, id); ok {
				mu.Lock()
				defer mu.Unlock()
				reports = append(reports, r)
			}
		})
	}
	asking.Wait()
	slices.SortFunc(reports, func(a, b Report) int { return cmp.Or(cmp.Compare(a.PID, b.PID), cmp.Compare(a.ID, b.ID)) })
	return reports, ctx.Err()
}

// find lists the IDs in the kernel's table of Unix sockets.
func find() ([]string, error) {
	table, err := os.Open("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	var ids []string
	prefix := " " + namePrefix()
	lines := bufio.NewScanner(table)
	for lines.Scan() {
		if _, id, ok := strings.Cut(lines.Text(), prefix); ok {
			ids = append(ids, id)
		}
	}
	// A connection that is being answered has its listener's name.
	slices.Sort(ids)
	return slices.Compact(ids), lines.Err()
}

// ask reports !ok for a device that has just closed, and for a name that another user took.
func ask(ctx context.Context, id string) (r Report, ok bool) {
	c, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: namePrefix() + id})
	if err != nil {
		return Report{ID: id, Error: err.Error()}, !errors.Is(err, unix.ECONNREFUSED)
	}
	defer c.Close()
	pid, ours := peer(c)
	if !ours {
		return r, false
	}
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	_ = c.SetReadDeadline(time.Now().Add(patience))
	switch err := json.NewDecoder(io.LimitReader(c, maxReportSize)).Decode(&r); {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, unix.ECONNRESET):
		return r, false
	case errors.Is(err, os.ErrDeadlineExceeded):
		r = Report{Error: "no answer; the process may be stopped"}
	case err != nil:
		r = Report{Error: err.Error()}
	}
	r.PID, r.ID = pid, id
	return r, true
}
