package mkey

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A Kind says what a key can do besides gathering. It is fixed when the key is made.
type Kind uint8

// The kinds.
const (
	Plain     Kind = iota
	Crypto         // always encrypts
	Signature      // may have a CRC or per-block signatures
	CryptoAndSignature
)

func (k Kind) String() string {
	return name(k, "plain", "crypto", "signature", "crypto and signature")
}

func (k Kind) encrypts() bool { return k&Crypto != 0 }
func (k Kind) signs() bool    { return k&Signature != 0 }

// A Key is an indirect key. It has one configuration at a time, and carries no
// traffic before its first. It is safe for concurrent use.
type Key struct {
	state atomic.Uint32
	// current is the latest configuration, or nil after Reset. mu guards changes.
	current atomic.Pointer[binding]
	pool    *Pool

	dev        *device
	kind       Kind
	index      uint32
	psvs       []uint32
	invalidate mlx5.WQE
	close      func() error

	mu  sync.Mutex
	tag uint8
	// older holds the earlier configurations that posted requests may still use.
	older []*binding
	// mismatches counts those that Check has seen, and mismatch is the next.
	mismatches uint32
	mismatch   atomic.Pointer[mlx5.SigError]
	// fields has the signature types, by side, of the configuration with each tag.
	fields *[256][2]mlx5.SigType
}

// The states of a key.
const (
	taken = iota // the caller's to use
	idle         // in its pool
	closed
)

// New makes a key of pd that belongs to no pool.
func New(pd *verbena.PD, kind Kind) (*Key, error) {
	dev, err := openDevice(pd, kind)
	var k *Key
	if err == nil {
		k, err = newKey(dev, kind)
	}
	if err == nil {
		k.close, err = dev.adopt("key", k.destroy)
	}
	return made(k, "new key", err)
}

func newKey(dev *device, kind Kind) (*Key, error) {
	ctx := mlx5.PoolKey(dev.Number(), kind.encrypts(), kind.signs(), &dev.caps)
	out, err := dev.run(mlx5.CreateKey(&ctx, nil))
	if err != nil {
		return nil, err
	}
	id := out.Key(ctx.Tag)
	k := &Key{dev: dev, kind: kind, index: id >> 8, tag: ctx.Tag, invalidate: new(mlx5.InvalidateUMR(id)).Encode()}
	if !kind.signs() {
		return k, nil
	}
	if out, err = dev.run(mlx5.CreatePSV(dev.Number(), 2)); err == nil {
		k.psvs, k.fields = []uint32{out.PSV(0), out.PSV(1)}, new([256][2]mlx5.SigType)
		dev.OnSignatureError(id, func(e mlx5.SigError) { k.mismatch.Store(&e) })
		err = k.arm()
	}
	if err != nil {
		_ = k.destroy()
		return nil, err
	}
	return k, nil
}

// Configure returns the request that gives k a new configuration, and the span
// of its whole wire side. Requests may use the span, or parts of it, as soon as
// they follow that request on its QP; other QPs, and peers given
// [verbena.Span.Remote], must wait for it to complete or be told by a later send.
//
// The last configuration serves the requests that are already posted. Its
// request and its span can no longer be posted, and its Remotes go stale once
// the new request has run; there are 256 keys, used in turn.
//
// The key keeps its regions' memory until it is configured again, reset, put
// back or closed. Closing one of them still ends peers' access to it at once.
func (k *Key) Configure(cfg Config) (verbena.Request, verbena.Span, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	id := k.index<<8 | uint32(k.tag+1)
	var b *binding
	var wireLen uint64
	err := k.usable()
	if err == nil {
		b, wireLen, err = newBinding(k, id, &cfg)
	}
	if err != nil {
		// A request that Post refuses, should the caller go on.
		return verbena.Request{Op: verbena.OpConfigureKey}, verbena.Span{}, bridge.Error("configure key", err)
	}
	k.tag++
	k.replace(b)
	if b.umr.HasSignature {
		k.fields[k.tag] = [...]mlx5.SigType{Wire: b.umr.Signature.Wire.Type, Memory: b.umr.Signature.Memory.Type}
	}
	return bridge.KeyRequest(verbena.OpConfigureKey, &b.work), bridge.Span(driver.Span{Mem: &b.mem, Len: int(wireLen), Key: id}), nil
}

func (k *Key) usable() error {
	switch k.state.Load() {
	case idle:
		return invalid("%w", ErrNotTaken)
	case closed:
		return verbena.ErrClosed
	}
	return nil
}

// replace makes b, which may be nil, the current configuration.
func (k *Key) replace(b *binding) {
	k.older = slices.DeleteFunc(k.older, func(old *binding) bool { return !old.mem.Busy() })
	if old := k.current.Swap(b); old != nil && !old.mem.Close() {
		k.older = append(k.older, old)
	}
}

// Invalidate returns the request that ends the key's configuration, in its turn
// on a QP. Transfers through the key then fail until it is configured again.
func (k *Key) Invalidate() verbena.Request {
	k.mu.Lock()
	defer k.mu.Unlock()
	return verbena.Request{Op: verbena.OpLocalInvalidate, Remote: verbena.Remote{Key: k.index<<8 | uint32(k.tag)}}
}

// Reset ends the key's configuration at once, lets go of its regions, and
// forgets a signature mismatch. When it returns, no peer is using the buffers.
//
// It fails with [verbena.ErrBusy] while another key covers k, or a request that
// configures or uses k is posted and its completion has not been polled.
func (k *Key) Reset() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	err := k.usable()
	if err == nil {
		err = k.checkUnused()
	}
	if err == nil {
		err = k.reset()
	}
	return bridge.Error("reset key", err)
}

var errBusy = fmt.Errorf("the key is %w by a posted request or another key", verbena.ErrBusy)

func (k *Key) checkUnused() error {
	busy := func(b *binding) bool { return b != nil && b.mem.Busy() }
	if busy(k.current.Load()) || slices.ContainsFunc(k.older, busy) {
		return errBusy
	}
	return nil
}

func (k *Key) reset() error {
	k.replace(nil)
	if err := k.dev.Execute(k.invalidate); err != nil {
		return err
	}
	_, err := k.takeMismatch()
	return err
}

// Check returns a [*SignatureError] if the key has met a signature that did not
// match, and nil if not. A mismatch fails no request, and the data moves all the
// same: call Check once a transfer has completed, or a peer has said that it has.
//
// A key reports only its first mismatch, whichever configuration met it. Check
// clears that, and re-arms the key for the next.
func (k *Key) Check() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	err := k.usable()
	if err == nil {
		var mismatch *SignatureError
		if mismatch, err = k.takeMismatch(); mismatch != nil && err == nil {
			err = mismatch
		}
	}
	return bridge.Error("check key", err)
}

func (k *Key) takeMismatch() (*SignatureError, error) {
	if !k.kind.signs() {
		return nil, nil
	}
	k.dev.CollectSignatureErrors()
	e := k.mismatch.Swap(nil)
	if e == nil {
		return nil, nil
	}
	k.mismatches++
	return signatureError(e, k.fields[uint8(e.Key)]), k.arm()
}

// arm has the device report the next mismatch.
func (k *Key) arm() error {
	u := mlx5.UMR{Key: k.index << 8, Mask: mlx5.MaskSigErrorCount, Context: mlx5.KeyContext{SigErrorCount: k.mismatches%2 == 0}}
	return k.dev.Execute(u.Encode())
}

// Close ends all access through the key and frees it. Posted requests that use
// it fail. A key from a pool is put back instead.
func (k *Key) Close() error {
	if k.pool != nil {
		return bridge.Error("close key", invalid("the key belongs to a pool"))
	}
	return k.close()
}

func (k *Key) destroy() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.state.Store(closed)
	k.dev.OnSignatureError(k.index<<8, nil)
	err := k.dev.destroy(mlx5.DestroyKey(k.index << 8))
	for _, psv := range k.psvs {
		err = errors.Join(err, k.dev.destroy(mlx5.DestroyPSV(psv)))
	}
	k.replace(nil)
	return err
}
