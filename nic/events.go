//go:build linux && (amd64 || arm64)

package nic

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// A watcher waits for one of the libraries' descriptors in Go's poller, so that
// no thread is parked in C.
type watcher struct {
	file *os.File
	done chan struct{}
}

// watch calls next, which takes one event, whenever fd is readable and until it
// returns false.
func watch(fd int32, next func() bool) (*watcher, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	if err := unix.SetNonblock(own, true); err != nil {
		_ = unix.Close(own)
		return nil, os.NewSyscallError("fcntl", err)
	}
	w := &watcher{os.NewFile(uintptr(own), "rdma events"), make(chan struct{})}
	raw, _ := w.file.SyscallConn() // fails only for a nil file
	go func() {
		defer close(w.done)
		_ = raw.Read(func(uintptr) bool { // ends when the file is closed
			for next() {
			}
			return false
		})
	}()
	return w, nil
}

// stop returns once next runs no more.
func (w *watcher) stop() {
	_ = w.file.Close()
	<-w.done
}

// An eventTarget is where the events of one QP, CQ or SRQ go.
type eventTarget struct {
	dev   *device
	owner any
	cq    *cq
}

// subscribe lets d see the adapter's asynchronous events.
func (a *adapter) subscribe(d *device) (err error) {
	a.opening.Lock()
	defer a.opening.Unlock()
	if a.events == nil {
		if a.events, err = watch(a.ctx.AsyncFD, a.nextEvent); err != nil {
			return err
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.devices[d] = struct{}{}
	return nil
}

func (a *adapter) unsubscribe(d *device) {
	a.opening.Lock()
	defer a.opening.Unlock()
	a.mu.Lock()
	delete(a.devices, d)
	last := len(a.devices) == 0
	a.mu.Unlock()
	if last {
		a.events.stop()
		a.events = nil
	}
}

// route sends an object's events to t. The zero target drops them.
func (a *adapter) route(object uintptr, t eventTarget) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if t.dev == nil {
		delete(a.owners, object)
	} else {
		a.owners[object] = t
	}
}

// destroyRouted destroys a C object that has events. Its address may be reused
// at once, so the route goes first.
func (a *adapter) destroyRouted(f abi.Func, object uintptr) error {
	a.route(object, eventTarget{})
	return f.Do(object)
}

func (a *adapter) nextEvent() bool {
	var c abi.AsyncEvent
	if abi.Verbs.GetAsyncEvent.Do(abi.Ref(a.ctx), abi.Ref(&c)) != nil {
		return false
	}
	// Until the event is acknowledged, its object cannot be destroyed.
	defer abi.Verbs.AckAsyncEvent.Run(abi.Ref(&c))
	a.dispatch(driver.EventType(c.Type), c.Element)
	return true
}

func (a *adapter) dispatch(typ driver.EventType, element uintptr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch typ {
	case driver.EventPortActive, driver.EventPortDown, driver.EventGIDChange, driver.EventDeviceFatal:
		for d := range a.devices {
			d.emit(driver.Event{Type: typ, Port: int(int32(element))})
		}
	case driver.EventCQOverrun, driver.EventQPFatal, driver.EventQPInvalidRequest, driver.EventQPAccessError,
		driver.EventEstablished, driver.EventSQDrained, driver.EventSRQError, driver.EventSRQLimit, driver.EventLastWQE:
		if t, ok := a.owners[element]; ok {
			if t.cq != nil {
				t.cq.overran.Store(true)
				t.cq.wake()
			}
			t.dev.emit(driver.Event{Type: typ, Owner: t.owner})
		}
	}
}
