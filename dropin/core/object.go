//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A rank orders the objects that a context closes: each before those it may use.
type rank uint8

const (
	rankQP rank = iota
	rankKey
	rankRegion
	rankQueue
	rankParentDomain
	rankDomain
)

// An object ties a C struct to its Go side.
type object struct {
	c     unsafe.Pointer
	value any
	ctx   *session // nil for what outlives contexts
	rank  rank
	// close ends the Go side, or fails and changes nothing. It may be nil.
	close  func() error
	handle uint32
	// imported marks a second name for another's value.
	imported bool
	gone     atomic.Bool
	pin      runtime.Pinner
}

var objects = struct {
	sync.Mutex
	byHandle map[uint32]*object
	last     uint32
}{byHandle: map[uint32]*object{}}

var errStale = errors.New("the object is missing, or went with a fork or with its context")

func head(c unsafe.Pointer) *C.struct_vb_head {
	return (*C.struct_vb_head)(unsafe.Add(c, -C.sizeof_struct_vb_head))
}

// adopt makes o the Go side of c, and returns its handle.
func adopt[T any](c *T, o *object) C.uint32_t {
	o.c = unsafe.Pointer(c)
	o.pin.Pin(o)
	h := head(o.c)
	h.core, h.generation = unsafe.Pointer(o), generation

	objects.Lock()
	defer objects.Unlock()
	for objects.last++; objects.byHandle[objects.last] != nil; {
		objects.last++
	}
	o.handle = objects.last
	objects.byHandle[o.handle] = o
	return C.uint32_t(o.handle)
}

// objectOf returns nil for a null or stale pointer.
func objectOf(c unsafe.Pointer) *object {
	if c == nil || head(c).generation != generation {
		return nil
	}
	return (*object)(head(c).core)
}

// find returns the Go side of a C struct, or the zero V. The C layer has checked
// a call's first object, so only the others need a test.
func find[V, T any](c *T) (v V) {
	if o := objectOf(unsafe.Pointer(c)); o != nil {
		v, _ = o.value.(V)
	}
	return v
}

// forget cuts the tie. No event about the object is delivered afterwards.
func (o *object) forget() {
	if o.gone.Swap(true) {
		return
	}
	if o.ctx != nil {
		o.ctx.events.purge(o)
	}
	objects.Lock()
	delete(objects.byHandle, o.handle)
	objects.Unlock()
	h := head(o.c)
	h.core, h.generation = nil, 0
	o.pin.Unpin()
}

func (o *object) destroy() error {
	if o.close != nil {
		if err := o.close(); err != nil && !exiting.Load() {
			return err
		}
	}
	o.forget()
	return nil
}

//export vb_destroy
func vb_destroy(c unsafe.Pointer) C.int { return errno(objectOf(c).destroy()) }

//export vb_forget
func vb_forget(c unsafe.Pointer) C.int {
	objectOf(c).forget()
	return 0
}

//export vb_import
func vb_import(ctx *C.struct_verbs_context, kind C.int, handle C.uint32_t, c unsafe.Pointer) C.int {
	objects.Lock()
	o := objects.byHandle[uint32(handle)]
	objects.Unlock()
	matches := false
	if o != nil {
		switch v := o.value.(type) {
		case *domain:
			matches = kind == C.VB_PD
		case *deviceMemory:
			matches = kind == C.VB_DM
		case *region:
			if mr := (*C.struct_ibv_mr)(c); kind == C.VB_MR {
				matches, mr.length = true, C.size_t(v.size)
				v.putKeys(mr)
			}
		}
	}
	if !matches {
		return C.ENOENT
	}
	adopt((*byte)(c), &object{value: o.value, ctx: find[*session](ctx), rank: o.rank, close: o.close, imported: true})
	return 0
}

// A session is a context: one opening of the device.
type session struct {
	events queue[driver.Event]
}

var contexts sync.Map // of *session

//export vb_open_context
func vb_open_context(c *C.struct_verbs_context) C.int {
	ctx := &session{events: queue[driver.Event]{fd: int(c.context.async_fd), async: true}}
	contexts.Store(ctx, nil)
	adopt(c, &object{value: ctx, close: ctx.close})
	return 0
}

// close ends what the program left behind, as the kernel would.
func (ctx *session) close() error {
	contexts.Delete(ctx)
	ctx.events.close()
	var left []*object
	objects.Lock()
	for _, o := range objects.byHandle {
		if o.ctx == ctx {
			left = append(left, o)
		}
	}
	objects.Unlock()
	slices.SortFunc(left, func(a, b *object) int { return cmp.Compare(a.rank, b.rank) })
	for _, o := range left {
		// What another context still uses lives on, without its name here.
		if o.imported || o.destroy() != nil {
			o.forget()
		}
	}
	return nil
}

func onAsyncEvent(ev driver.Event) {
	if o, ok := ev.Owner.(*object); ok {
		o.ctx.events.push(o, ev)
		return
	}
	for ctx := range contexts.Range {
		ctx.(*session).events.push(nil, ev)
	}
}

//export vb_next_async_event
func vb_next_async_event(c *C.struct_verbs_context, out *C.struct_ibv_async_event) C.int {
	about, ev, ok := find[*session](c).events.pop()
	if !ok {
		return C.ENOMSG
	}
	*out = C.struct_ibv_async_event{event_type: uint32(ev.Type)}
	if about != nil {
		*as[uintptr](&out.element) = uintptr(about.c)
	} else {
		*as[C.int](&out.element) = C.int(ev.Port)
	}
	return 0
}

// A channel is a completion channel or an event channel of the connection manager.
type channel = queue[*cmEvent]

//export vb_create_channel
func vb_create_channel(c unsafe.Pointer, fd C.int) C.int {
	ch := &channel{fd: int(fd)}
	adopt((*byte)(c), &object{value: ch, close: func() error { ch.close(); return nil }})
	return 0
}
