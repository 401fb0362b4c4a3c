package verbena

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Window opens part of a region to peers, with rights and a key of its own.
// Binding one is a posted request, and far cheaper than a registration.
type Window struct {
	drv    driver.MW
	pd     *PD
	typ    WindowType
	life   life
	member member[*Window]

	mu  sync.Mutex
	key uint32
	// over holds the regions of the last two binds, since the last may have failed.
	over [2]*Region
}

// NewWindow makes a window that is not bound.
func (pd *PD) NewWindow(typ WindowType) (*Window, error) {
	w := &Window{pd: pd, typ: typ}
	err := pd.windows.adopt(&w.member, w, &w.life, func() (err error) {
		if typ != WindowType1 && typ != WindowType2 {
			return driver.Invalid("unknown window type %d", typ)
		}
		if w.drv, err = pd.drv.NewMW(driver.MWType(typ)); err == nil {
			w.key = w.drv.Key()
		}
		return err
	})
	return made(w, "new window", err)
}

// Bind returns the request that opens s to peers with the remote rights in
// access, and the Remote that they will use. A send that carries the Remote may
// follow the request in the same batch. Each Bind has a new key, so that
// earlier Remotes go stale; there are 256 keys, used in turn.
//
// The region needs WindowBind, and LocalWrite if the window allows writes or
// atomics, and must not be ZeroBased; only a type 2 window may be. Otherwise the
// request completes with StatusWindowBind.
func (w *Window) Bind(s Span, access Access) (Request, Remote, error) {
	r := s.region()
	var err error
	switch {
	case r == nil || r.pd.dev != w.pd.dev:
		err = driver.Invalid("the span is not part of a region of this device")
	case w.life.closed.Load() || s.mem.Closed():
		err = ErrClosed
	case access&^(RemoteWrite|RemoteRead|RemoteAtomic|ZeroBased) != 0:
		err = driver.Invalid("a window cannot have the access %v", access)
	}
	if err != nil {
		// A request that Post refuses, should the caller go on.
		return Request{Op: OpBindWindow}, Remote{}, wrap("bind window", err)
	}
	work := &driver.KeyWork{Window: w.drv, Region: r.drv, Range: s.driver(), Access: driver.Access(access), NewKey: w.nextKey(r)}
	remote := Remote{Addr: s.addr, Len: uint64(s.len), Key: work.NewKey}
	if access&ZeroBased != 0 {
		remote.Addr = 0
	}
	return Request{Op: OpBindWindow, key: work}, remote, nil
}

// Unbind returns the request that ends the access that the last Bind gave.
func (w *Window) Unbind() Request {
	w.mu.Lock()
	key, r := w.key, w.over[0]
	w.mu.Unlock()
	if w.typ == WindowType2 {
		return Request{Op: OpLocalInvalidate, Remote: Remote{Key: key}}
	}
	return Request{Op: OpBindWindow, key: &driver.KeyWork{Window: w.drv, NewKey: w.nextKey(r)}}
}

func (w *Window) nextKey(r *Region) uint32 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if r != w.over[0] {
		w.over = [2]*Region{r, w.over[0]}
	}
	w.key = w.key&^0xff | (w.key+1)&0xff
	return w.key
}

func (w *Window) mayCover(r *Region) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.over[0] == r || w.over[1] == r
}

// Close ends the window's access and frees it.
func (w *Window) Close() error {
	return w.life.end(func() error {
		defer w.pd.windows.remove(&w.member)
		return wrap("close window", w.drv.Close())
	})
}
