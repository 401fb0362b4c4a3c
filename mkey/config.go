package mkey

import (
	"fmt"
	"math"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A Side is one of the two views of a key's bytes.
type Side uint8

// The sides.
const (
	Wire   Side = iota // what requests and peers see
	Memory             // what the buffers hold
)

func (s Side) String() string { return name(s, "wire", "memory") }

// Config says what a key covers, who may use it, and what it does to the bytes.
type Config struct {
	// Spans are joined in order, up to 52 of them; XTS and a signature each take
	// the room of 4. A span may be one of a plain key, within Limits.KeyNesting.
	Spans []verbena.Span
	// Strides, in place of Spans, take turns for so many Rounds. There is room
	// for one fewer of them.
	Strides []Stride
	Rounds  int

	// Access is the key's own, whatever the regions allow their peers. To be
	// written through the key, they need only LocalWrite.
	Access verbena.Access
	// RemoteInvalidate lets a peer end the configuration with OpSendInvalidate.
	RemoteInvalidate bool

	// XTS is for a key that encrypts, which must have it.
	XTS *XTS
	// CRC or Blocks is for a key with signatures.
	CRC    *CRC
	Blocks *Blocks
}

// A Stride gives the next Len bytes of its span to each round, and then passes
// over Skip bytes. Len and Skip together are at most 65535.
type Stride struct {
	Span      verbena.Span
	Len, Skip int
}

// A binding is one configuration of a key. Requests that post it, or that use
// its span, hold its mem; it holds the memory of its own spans.
type binding struct {
	mem  driver.Memory
	work driver.KeyWork
	umr  mlx5.UMR
	held []*driver.Memory

	// These save the usual configuration further allocations.
	fewEntries [4]mlx5.SGE
	fewHeld    [4]*driver.Memory
	psvs       [2]mlx5.SetPSV
}

// newBinding encodes cfg for k under the key id, and returns its length on the wire.
func newBinding(k *Key, id uint32, cfg *Config) (b *binding, wireLen uint64, err error) {
	b = &binding{umr: mlx5.UMR{
		Key: id, Mask: mlx5.MaskFree | mlx5.MaskTag | mlx5.MaskLength | mlx5.MaskAccess | mlx5.MaskRemoteInvalidate,
		Context: mlx5.KeyContext{QPN: mlx5.NoQP, Tag: uint8(id), RemoteInvalidate: cfg.RemoteInvalidate},
	}}
	b.held, b.work.UMR, b.work.Range.Mem = b.fewHeld[:0], &b.umr, &b.mem
	b.mem.Init(b, b.release)
	if b.umr.Context.Rights, err = rights(cfg.Access); err == nil {
		err = b.layOut(k, cfg)
	}
	if err == nil {
		wireLen, err = b.transform(k, cfg)
	}
	if err != nil {
		b.release()
		return nil, 0, err
	}
	return b, wireLen, nil
}

func (b *binding) release() {
	for _, m := range b.held {
		m.Drop()
	}
	clear(b.held)
}

func rights(a verbena.Access) (r mlx5.Rights, err error) {
	const writes = verbena.LocalWrite | verbena.RemoteWrite | verbena.RemoteAtomic
	if a&^(writes|verbena.RemoteRead) != 0 {
		return 0, invalid("a key cannot have the access %v", a)
	}
	if a&writes != 0 {
		a |= verbena.LocalWrite
	}
	return driver.Access(a).Rights(), nil
}

func (b *binding) layOut(k *Key, cfg *Config) error {
	u := &b.umr
	switch {
	case (len(cfg.Spans) == 0) == (len(cfg.Strides) == 0):
		return invalid("a key needs either Spans or Strides")
	case (len(cfg.Strides) > 0) != (cfg.Rounds != 0) || cfg.Rounds < 0 || int64(cfg.Rounds) > math.MaxUint32:
		return invalid("%d Strides cannot have %d Rounds", len(cfg.Strides), cfg.Rounds)
	}
	u.Entries, u.Rounds = b.fewEntries[:0], uint32(cfg.Rounds)
	for i, s := range cfg.Spans {
		if s.Len() == 0 {
			continue
		}
		if s.Len() < 0 || int64(s.Len()) > mlx5.MaxEntryLen {
			return invalid("span %d has %d bytes, and 2 GiB is the most", i, s.Len())
		}
		if err := b.hold(k, s); err != nil {
			return fmt.Errorf("span %d: %w", i, err)
		}
		u.Entries = append(u.Entries, mlx5.SGE{Addr: s.Addr(), Len: uint32(s.Len()), Key: s.Key()})
	}
	for i, s := range cfg.Strides {
		step := int64(s.Len) + int64(s.Skip)
		if s.Len <= 0 || s.Skip < 0 || uint64(step) > mlx5.MaxStride {
			return invalid("stride %d cannot take %d bytes and skip %d", i, s.Len, s.Skip)
		}
		if need := int64(cfg.Rounds)*step - int64(s.Skip); need > int64(s.Span.Len()) {
			return invalid("stride %d needs %d bytes, and its span has %d", i, need, s.Span.Len())
		}
		if err := b.hold(k, s.Span); err != nil {
			return fmt.Errorf("stride %d: %w", i, err)
		}
		u.Strides = append(u.Strides, mlx5.Stride{Addr: s.Span.Addr(), Key: s.Span.Key(), Count: uint32(s.Len), Step: uint32(step)})
	}
	if u.Context.Length = u.LayoutLen(); u.Context.Length == 0 {
		return invalid("the spans are all empty")
	}
	return nil
}

// hold keeps a span's region or key for as long as b lasts.
func (b *binding) hold(k *Key, s verbena.Span) error {
	m := bridge.DriverSpan(s).Mem
	if m == nil || len(b.held) > 0 && b.held[len(b.held)-1] == m {
		return nil
	}
	if inner, ok := m.Owner.(*binding); ok && (inner.umr.BSFOctowords() != 0 || inner.umr.Key>>8 == k.index) {
		return invalid("a key cannot cover itself, or a key that encrypts or signs")
	}
	if !m.Hold() {
		return fmt.Errorf("its region or key is %w", verbena.ErrClosed)
	}
	b.held = append(b.held, m)
	return nil
}

func (b *binding) transform(k *Key, cfg *Config) (wireLen uint64, err error) {
	u, s := &b.umr, &b.umr.Signature
	u.HasSignature = cfg.CRC != nil || cfg.Blocks != nil
	switch {
	case k.kind.encrypts() && cfg.XTS == nil:
		err = invalid("a key of kind %v needs XTS", k.kind)
	case cfg.XTS != nil && !k.kind.encrypts():
		err = invalid("a key of kind %v cannot have XTS", k.kind)
	case u.HasSignature && !k.kind.signs():
		err = invalid("a key of kind %v cannot have a signature", k.kind)
	case cfg.CRC != nil && cfg.Blocks != nil:
		err = invalid("a key cannot have both CRC and Blocks")
	case cfg.CRC != nil:
		err = cfg.CRC.encode(k, u)
	case cfg.Blocks != nil:
		err = cfg.Blocks.encode(k, u)
	}
	wireLen = withFields(&s.Wire, dataIn(&s.Memory, u.Context.Length))
	if err == nil && cfg.XTS != nil {
		err = cfg.XTS.encode(k.dev, u, wireLen)
	}
	if err != nil {
		return 0, err
	}

	if room := mlx5.MaxEntries - u.BSFOctowords() - min(1, len(u.Strides)); len(u.Entries)+len(u.Strides) > room {
		return 0, &verbena.LimitError{
			Err: verbena.ErrTooManySGEs, Name: "the room for a key's spans", Limit: room, Asked: len(u.Entries) + len(u.Strides),
		}
	}
	if k.kind != Plain { // also to switch an earlier signature off
		u.Mask, u.Context.BSFEnable = u.Mask|mlx5.MaskBSFEnable, u.BSFOctowords() != 0
	}
	if cfg.Blocks != nil {
		b.work.PSVs = b.psvs[:0]
		for _, d := range [...]*mlx5.SigDomain{&s.Memory, &s.Wire} {
			if d.Signed() {
				b.work.PSVs = append(b.work.PSVs, d.StartPSV())
			}
		}
	}
	return wireLen, nil
}
