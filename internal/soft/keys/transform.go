package keys

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/xts"
)

// A transform is what a key does to data between memory and the wire:
//
//	memory <-> [cipher] <-> signature step <-> [cipher] <-> wire
//
// with the cipher in at most one of its places. Data leaves by being pulled
// through the steps, from any offset, and enters by being pushed, in order.
// Offsets count from the start of the key, in the stream at that step.
type transform struct {
	// The key's lock guards these.
	hasCrypto, hasSignature bool
	crypto                  mlx5.CryptoBSF
	signature               mlx5.SignatureBSF
	tweak                   xts.Tweak

	// compile derives these.
	active         bool
	broken         *Fault
	shape          uint32 // counts compilations
	cipherAtWire   bool
	cipherAtMemory bool
	wire, memory   domain
	total          *mlx5.SigDomain // of a transaction CRC
	dataLen        uint64
	wireLen        uint64

	// mu is held, inside the key's lock, while data moves.
	mu      sync.Mutex
	errors  uint32 // signature errors reported
	crc     transaction
	field   [8]byte // a signature field on its way
	cached  cachedUnit
	scratch *[mlx5.MaxBlockSize]byte
}

func (x *transform) setBSFs(umr *mlx5.UMR, bigEndianTweak bool) {
	x.hasCrypto, x.crypto, x.hasSignature, x.signature = umr.HasCrypto, umr.Crypto, umr.HasSignature, umr.Signature
	x.tweak.Lo, x.tweak.Hi = mlx5.ParseTweak(umr.Crypto.Tweak, bigEndianTweak)
}

// compile readies the transform for a new configuration.
func (x *transform) compile(ctx *mlx5.KeyContext) {
	x.shape++
	x.broken, x.total, x.wire, x.memory, x.crc = nil, nil, domain{}, domain{}, transaction{}
	x.cached.wipe()
	if x.scratch != nil && ctx.Free {
		clear(x.scratch[:])
	}

	s := &x.signature
	signed := ctx.BSFEnable && x.hasSignature && (s.Wire.Signed() || s.Memory.Signed())
	x.active = signed || ctx.Crypto
	x.cipherAtWire = ctx.Crypto && signed && x.crypto.Order.CipherAtWire()
	x.cipherAtMemory = ctx.Crypto && !x.cipherAtWire
	x.dataLen, x.wireLen = ctx.Length, ctx.Length
	switch {
	case ctx.Crypto && (!ctx.BSFEnable || !x.hasCrypto):
		x.broken = faultNoCrypto
	case !signed:
	case s.Wire.Type == mlx5.TransactionCRC32C:
		x.total = &s.Wire
		x.wireLen += trailer(x.total)
	case s.Memory.Type == mlx5.TransactionCRC32C:
		x.total = &s.Memory
		x.dataLen -= trailer(x.total)
		x.wireLen = x.dataLen
	default:
		x.wire, x.memory = newDomain(&s.Wire), newDomain(&s.Memory)
		x.dataLen = x.memory.dataIn(ctx.Length)
		x.wireLen = x.wire.offset(x.dataLen)
	}
	if x.total != nil && x.dataLen != uint64(s.DataLen) {
		x.broken = faultDataLen
	}
}

func (x *transform) perBlock() bool { return x.wire.block|x.memory.block != 0 }

// A span is one transfer's place in each stream.
type span struct {
	memoryEnd              uint64
	cipherStart, cipherEnd uint64
	// legal says that the cipher can end its last data unit at cipherEnd.
	legal bool
}

func (x *transform) span(start, end uint64, entering bool) span {
	s := span{memoryEnd: x.memoryOffset(end, entering), cipherStart: start, cipherEnd: end, legal: true}
	if !x.cipherAtWire && !x.cipherAtMemory {
		return s
	}
	n := end - start
	if x.cipherAtMemory && (x.total != nil || x.perBlock()) {
		s.cipherStart, s.cipherEnd, n = x.memoryOffset(start, entering), s.memoryEnd, s.memoryEnd
	}
	s.legal = mlx5.XTSCanEnd(n, s.cipherEnd, uint64(x.crypto.BlockSize))
	return s
}

// memoryOffset returns how much memory the first bytes of the wire stream involve.
func (x *transform) memoryOffset(wire uint64, entering bool) uint64 {
	if x.total != nil {
		if x.total == &x.signature.Memory && wire == x.dataLen {
			return wire + trailer(x.total)
		}
		return min(wire, x.dataLen)
	}
	data, inField := x.wire.locate(wire)
	if entering && inField >= 0 && x.memory.endsAt(data) {
		return x.memory.offset(data) - x.memory.field // it waits for the wire's field
	}
	return x.memory.offset(data)
}

// check judges a transfer that starts at an offset, and returns its end in memory.
func (x *transform) check(a *Access, start uint64) (uint64, *Fault) {
	entering := a.right.writes()
	switch {
	case x.broken != nil:
		return 0, x.broken
	case !within(start, a.n, x.wireLen):
		return 0, faultRange
	case x.total != nil && a.table.psv(x.total.PSV, a.user.PD) == nil:
		return 0, faultPSV
	}
	s := x.span(start, start+a.n, entering)
	if entering && !x.mayEnterAt(start, &s) {
		return 0, faultStart
	}
	if x.cipherAtWire || x.cipherAtMemory {
		if f := a.table.deks.get(x.crypto.DEK).admits(&x.crypto, a.user.PD); f != nil {
			return 0, f
		}
		if !s.legal && a.right != LocalWrite { // a receive may end sooner
			return 0, faultLength
		}
	}
	return s.memoryEnd, nil
}

// mayEnterAt reports whether data can enter from an offset without the bytes before it.
func (x *transform) mayEnterAt(start uint64, s *span) bool {
	if data, inField := x.wire.locate(start); inField >= 0 || !x.wire.startsAt(data) || !x.memory.startsAt(data) {
		return false
	}
	if !x.cipherAtWire && !x.cipherAtMemory || s.cipherStart == s.cipherEnd {
		return true
	}
	// Within a data unit, only the blocks that ciphertext stealing joins depend on each other.
	unit := uint64(x.crypto.BlockSize)
	skip := s.cipherStart % unit
	return skip%xts.BlockSize == 0 && skip+xts.BlockSize <= min(unit, s.cipherEnd-s.cipherStart+skip) || skip == 0
}

// A Carry holds what a transform has taken in but cannot store yet, between the
// packets of one transfer. The zero value is ready for use.
type Carry struct{ state *carry }

type carry struct {
	x     *transform
	shape uint32
	next  uint64 // the wire offset that must come next

	// unit holds the cipher's stream from offset from up to to, at its place in the data unit.
	from, to uint64
	unit     [mlx5.MaxBlockSize]byte

	in, out checksum
	field   [8]byte
}

// A mover moves data through a key for one call.
type mover struct {
	walker
	span
	k *key

	x        *transform
	id       uint32
	cipher   *xts.Cipher
	psv      *psv
	carry    *carry
	sigError *mlx5.SigError
}

// transform does one call's work. The caller holds the key's lock.
func (m *mover) transform(a *Access, op operation, b []byte, off uint64, c *Carry) (f *Fault) {
	x, start := m.k.x, a.addr-m.k.ctx.Start
	m.x, m.id = x, a.id
	end := start + a.n
	if op == opFinish {
		end = start + off
	}
	m.span = x.span(start, end, op >= opWrite)
	if x.total != nil {
		if m.psv = m.t.psv(x.total.PSV, m.user.PD); m.psv == nil {
			return faultPSV
		}
	}
	if x.cipherAtWire || x.cipherAtMemory {
		d := m.t.deks.get(x.crypto.DEK)
		if d.admits(&x.crypto, m.user.PD) != nil || !d.pin() {
			return faultDEK
		}
		defer d.unpin()
		m.cipher = d.cipher
	}

	x.mu.Lock()
	defer x.mu.Unlock()
	if off == 0 || op >= opWrite {
		x.cached.n = 0 // memory may have changed since the last transfer
	}
	if start+off == 0 && op != opRepeat {
		x.crc.running = false
	}
	if op < opWrite {
		f = m.readWire(b, start+off)
	} else if f = m.resume(c, start+off, off == 0); f == nil {
		f = m.receive(op, b, start+off, end)
	}
	if m.sigError != nil {
		a.sigError = m.sigError
	}
	return f
}

// resume takes up the carry of a transfer that has reached a wire offset.
func (m *mover) resume(c *Carry, at uint64, first bool) *Fault {
	if c.state == nil {
		c.state = new(carry)
	}
	s := c.state
	if first {
		s.x, s.shape, s.next, s.from, s.to = m.x, m.x.shape, at, 0, 0
	}
	if s.x != m.x || s.shape != m.x.shape || s.next != at {
		return faultChanged
	}
	m.carry = s
	return nil
}

func (m *mover) receive(op operation, src []byte, at, end uint64) *Fault {
	x := m.x
	m.carry.next += uint64(len(src))
	switch {
	case m.carry.next == end && !m.legal:
		return faultLength
	case op == opWrite && x.cipherAtWire:
		return m.writeCipher(src, at)
	case op == opWrite:
		return m.writeSigned(src, at)
	}
	data, inField := x.wire.locate(end)
	if inField >= 0 || !x.wire.startsAt(data) || !x.memory.startsAt(data) || x.total != nil && end != x.wireLen {
		return faultUnsigned
	}
	if c := m.carry; c.from != c.to {
		return m.flushUnit()
	}
	return nil
}

func (m *mover) readWire(dst []byte, at uint64) *Fault {
	if m.x.cipherAtWire {
		return m.readCipher(dst, at)
	}
	return m.readSigned(dst, at)
}

// readSigned pulls from the wire side of the signature step.
func (m *mover) readSigned(dst []byte, at uint64) *Fault {
	switch {
	case m.x.total != nil:
		return m.readTransaction(dst, at)
	case m.x.perBlock():
		return m.readBlocks(dst, at)
	}
	return m.pull(dst, at, nil)
}

// writeSigned pushes into the wire side of the signature step.
func (m *mover) writeSigned(src []byte, at uint64) *Fault {
	switch {
	case m.x.total != nil:
		return m.writeTransaction(src, at)
	case m.x.perBlock():
		return m.writeBlocks(src, at)
	}
	return m.push(src, at, nil)
}

// pull reads from the memory side of the signature step, adding to sum if it is not nil.
func (m *mover) pull(dst []byte, at uint64, sum *checksum) *Fault {
	if !m.x.cipherAtMemory {
		return m.readMemory(dst, at, sum)
	}
	f := m.readCipher(dst, at)
	sum.update(dst)
	return f
}

// push writes to the memory side of the signature step, adding to sum if it is not nil.
func (m *mover) push(src []byte, at uint64, sum *checksum) *Fault {
	if !m.x.cipherAtMemory {
		return m.writeMemory(src, at, sum)
	}
	sum.update(src)
	return m.writeCipher(src, at)
}

// pullInto adds n bytes to sum without delivering them.
func (m *mover) pullInto(sum *checksum, at, n uint64) *Fault {
	if m.x.scratch == nil && n > 0 {
		m.x.scratch = new([mlx5.MaxBlockSize]byte)
	}
	for n > 0 {
		b := m.x.scratch[:min(n, mlx5.MaxBlockSize)]
		if f := m.pull(b, at, sum); f != nil {
			return f
		}
		at, n = at+uint64(len(b)), n-uint64(len(b))
	}
	return nil
}

func (m *mover) readMemory(dst []byte, at uint64, sum *checksum) *Fault {
	for len(dst) > 0 {
		p, f := m.piece(m.k, at, uint64(len(dst)))
		if f != nil {
			return f
		}
		sum.copy(dst[:len(p)], p)
		dst, at = dst[len(p):], at+uint64(len(p))
	}
	return nil
}

func (m *mover) writeMemory(src []byte, at uint64, sum *checksum) *Fault {
	const tail = 16
	for len(src) > 0 {
		p, f := m.piece(m.k, at, uint64(len(src)))
		if f != nil {
			return f
		}
		part := src[:len(p)]
		src, at = src[len(p):], at+uint64(len(p))
		switch body := len(p) - tail; {
		case at != m.memoryEnd:
			sum.copy(p, part)
		case sum != nil && body > 0 && !overlap(p, part):
			sum.copy(p[:body], part[:body])
			p, part = p[body:], part[body:]
			fallthrough
		default:
			sum.update(part)
			store(p, part, true)
		}
	}
	return nil
}

// report raises a signature error, if the program has re-armed the key since the last one.
func (m *mover) report(e mlx5.SigError) {
	if x := m.x; (x.errors&1 == 1) != m.k.ctx.SigErrorCount {
		x.errors++
		e.Key = m.id
		m.sigError = new(e)
	}
}
