package soft

import (
	"encoding/binary"
	"runtime"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// The one-copy path moves a write, read or atomic without packets: into memory
// that another process has granted, or between two QPs of this device. It runs
// only when nothing earlier is in flight, which keeps the order. It reports no
// errors: whatever it cannot do goes by packets, and fails there if it must.

const (
	// worthWaiting is the size from which one copy repays the wait for a send's acknowledgement.
	worthWaiting = 4096
	// directChunk bounds how long a revocation waits.
	directChunk = 1 << 20
	maxGrants   = 1024
)

// grants are the peer's regions that a QP may use directly, by key.
type grants struct {
	newest *link.Grant
	all    map[uint32]*link.Grant // only once there are several
}

func (g *grants) add(grant *link.Grant) {
	if g.all == nil && g.newest != nil && g.newest.Key != grant.Key {
		g.all = map[uint32]*link.Grant{g.newest.Key: g.newest}
	}
	if len(g.all) >= maxGrants {
		clear(g.all)
	}
	if g.newest = grant; g.all != nil {
		g.all[grant.Key] = grant
	}
}

func (g *grants) find(key uint32) *link.Grant {
	if g.newest == nil || g.newest.Key == key {
		return g.newest
	}
	return g.all[key]
}

// entered is the grant that a run of writes is inside, if any.
type entered struct {
	grant  *link.Grant
	region []byte
	bytes  int
}

// open returns n bytes of the peer's memory to write to, or nil. It leaves and
// enters again before a revocation has waited for directChunk bytes.
func (e *entered) open(all *grants, at *driver.Remote, n int) []byte {
	if e.bytes += n; e.grant == nil || e.grant.Key != at.Key || e.bytes > directChunk {
		e.leave()
		g := all.find(at.Key)
		if g == nil || !g.Write {
			return nil
		}
		if e.region = g.Enter(); e.region == nil {
			return nil
		}
		e.grant, e.bytes = g, n
	}
	start, length := at.Addr-e.grant.Addr, min(e.grant.Len, uint64(len(e.region)))
	if start > length || uint64(n) > length-start {
		return nil
	}
	return e.region[start:][:n]
}

func (e *entered) leave() {
	if e.grant != nil {
		e.grant.Leave()
		e.grant = nil
	}
}

// wantsGrant says whether a request asks for its target, by the MigReq bit,
// which means nothing else between processes.
func (q *QP) wantsGrant(t *mlx5.Transfer) bool {
	return q.link.Sharer != nil && q.typ == driver.RC && t.Len > 0 && q.sender.grants.find(t.RemoteKey) == nil
}

// offer grants the peer the region behind an access that has passed its checks.
func (q *QP) offer(a *keys.Access, key uint32) {
	if q.link.Sharer == nil || q.typ != driver.RC {
		return
	}
	if segment, addr, length, rights := a.Shareable(); segment != nil {
		rights &= q.attrs.Access
		q.offered = true
		q.link.Sharer.Offer(q.attrs.DestQPN, link.Terms{
			Key: key, Addr: addr, Len: length,
			Read: rights&driver.RemoteRead != 0, Write: rights&driver.RemoteWrite != 0, Atomic: rights&driver.RemoteAtomic != 0,
		}, segment)
	}
}

func opening(peerQPN, firstPSN uint32, access driver.Access) uint64 {
	return uint64(peerQPN)<<32 | uint64(firstPSN)<<8 | uint64(access&driver.RemoteAccess)
}

// open lets the QP's peer, if it is on this device, reach its memory without its lock.
func (q *QP) open() {
	// A pipelined QP's state changes on a signature error, which takes the lock.
	pipelined := q.sender != nil && q.sender.pipelined
	if a := &q.attrs; q.typ == driver.RC && a.State >= driver.StateRTS && q.ownPeer && !pipelined {
		q.opening.Store(opening(a.DestQPN, a.RecvPSN, a.Access))
	}
}

// shut ends all access that goes around the QP's responder.
func (q *QP) shut() {
	if q.offered {
		q.offered = false
		q.link.Sharer.Revoke()
	}
	q.opening.Store(0)
	for q.visitors.Load() != 0 {
		runtime.Gosched()
	}
}

func (q *QP) mayGoDirect(op mlx5.Opcode, t *mlx5.Transfer) bool {
	if op == mlx5.OpWriteImm || t.Len == 0 || q.typ != driver.RC || op.IsAtomic() && t.RemoteAddr%8 != 0 {
		return false
	}
	return q.link.Direct || q.sender.grants.find(t.RemoteKey) != nil || q.ownPeer && q.inPlace(op, t)
}

// inPlace reports whether a write or read within this device goes through a key
// into the memory that it comes from. Packets cannot carry that on a lossy link:
// a resend would transform bytes that have been replaced.
func (q *QP) inPlace(op mlx5.Opcode, t *mlx5.Transfer) (overlaps bool) {
	peer := q.dev.qps.get(q.attrs.DestQPN)
	if peer == nil || t.Inline || op.IsAtomic() {
		return false
	}
	near, far := keys.LocalRead, keys.RemoteWrite
	if op == mlx5.OpRead {
		near, far = keys.LocalWrite, keys.RemoteRead
	}
	var local, remote keys.Access
	if q.dev.keys.Open(&remote, t.RemoteKey, t.RemoteAddr, t.Len, far, peer.user) != nil {
		return false
	}
	defer remote.Close()
	for list := t.Data; len(list) > 0 && !overlaps; list = list[mlx5.Octoword:] {
		e := mlx5.ParseSGE(list)
		if q.dev.keys.Open(&local, e.Key, e.Addr, uint64(e.Len), near, q.user) != nil {
			return false
		}
		if remote.Plain() == nil {
			overlaps = remote.Overlaps(local.Plain())
		} else if local.Plain() == nil {
			overlaps = local.Overlaps(remote.Plain())
		}
		local.Close()
	}
	return overlaps
}

func (q *QP) goDirect(op mlx5.Opcode, t *mlx5.Transfer) (done bool) {
	if q.ownPeer {
		done = q.visit(op, t)
	} else {
		done = q.useGrant(op, t)
	}
	if !done {
		return false
	}
	if q.traffic.oneCopyBytes += t.Len; op == mlx5.OpWrite {
		q.traffic.bytesSent += t.Len
	} else {
		q.traffic.bytesReceived += t.Len
	}
	return true
}

func (q *QP) useGrant(op mlx5.Opcode, t *mlx5.Transfer) bool {
	s := q.sender
	g := s.grants.find(t.RemoteKey)
	start := t.RemoteAddr - g.Addr
	allowed := op == mlx5.OpWrite && g.Write || op == mlx5.OpRead && g.Read || op.IsAtomic() && g.Atomic
	if !allowed || start > g.Len || t.Len > g.Len-start || op.IsAtomic() && start%8 != 0 {
		return false
	}
	for off := uint64(0); off < t.Len; off += directChunk {
		region := g.Enter()
		if region == nil {
			// One revocation ends all of a peer's grants.
			s.grants = grants{}
			return false
		}
		ok := start+t.Len <= uint64(len(region)) && q.moveDirect(op, t, region[start+off:start+min(t.Len, off+directChunk)], off)
		g.Leave()
		if !ok {
			return false
		}
	}
	return true
}

// moveDirect moves the part of a transfer that starts off bytes in, between the
// local list and plain remote memory.
func (q *QP) moveDirect(op mlx5.Opcode, t *mlx5.Transfer, remote []byte, off uint64) bool {
	last := off+uint64(len(remote)) == t.Len
	switch op {
	case mlx5.OpRead:
		return q.scatter(t.Data, remote, off, last, q.user, &q.sender.carry) == nil
	case mlx5.OpWrite:
		return q.gatherInOrder(remote, t, off)
	case mlx5.OpFetchAdd:
		return q.storeResult(t, mem.FetchAdd(remote, t.Value))
	default:
		return q.storeResult(t, mem.CompareSwap(remote, t.Compare, t.Value))
	}
}

// gatherInOrder is gather with the last eight bytes stored last.
func (q *QP) gatherInOrder(dst []byte, t *mlx5.Transfer, off uint64) bool {
	if t.Inline {
		mem.CopyInOrder(dst, t.Data)
		return true
	}
	if len(t.Data) == mlx5.Octoword && q.dev.keys.Load(dst, mlx5.ParseSGE(t.Data), off, q.user.PD, q.pusher(), true) {
		return true
	}
	if n := len(dst) - 8; n > 0 {
		if q.gather(dst[:n], t, off, false) != nil {
			return false
		}
		dst, off = dst[n:], off+uint64(n)
		mem.StoreFence()
	}
	return q.gather(dst, t, off, false) == nil
}

// storeResult delivers an atomic's result. The atomic has run, so a failure
// here must not send it round again by packets.
func (q *QP) storeResult(t *mlx5.Transfer, old uint64) bool {
	s := q.sender
	s.spoiled = q.scatter(t.Data, binary.NativeEndian.AppendUint64(s.word[:0], old), 0, true, q.user, &s.carry)
	return s.spoiled == nil
}

// visit runs a request against a QP of this device.
func (q *QP) visit(op mlx5.Opcode, t *mlx5.Transfer) bool {
	peer := q.dev.qps.get(q.attrs.DestQPN)
	if peer == nil {
		return false
	}
	need, right := driver.RemoteAtomic, keys.RemoteAtomic
	switch op {
	case mlx5.OpWrite:
		need, right = driver.RemoteWrite, keys.RemoteWrite
	case mlx5.OpRead:
		need, right = driver.RemoteRead, keys.RemoteRead
	}
	peer.visitors.Add(1)
	defer peer.visitors.Add(-1)
	others := uint64(driver.RemoteAccess &^ need)
	if peer.opening.Load()&^others != opening(q.num, q.attrs.SendPSN, need) {
		return false
	}
	var a keys.Access
	if q.dev.keys.Open(&a, t.RemoteKey, t.RemoteAddr, t.Len, right, peer.user) != nil {
		return false
	}
	done := q.visitKey(op, t, &a)
	if e := a.TakeSigError(); e != nil {
		peer.sendCQ.pushSigError(e)
	}
	a.Close()
	q.answered = q.answered || done
	return done
}

func (q *QP) visitKey(op mlx5.Opcode, t *mlx5.Transfer, remote *keys.Access) bool {
	s := q.sender
	if op.IsAtomic() {
		old, f := remote.Atomic(op == mlx5.OpCompareSwap, t.Compare, t.Value)
		return f == nil && q.storeResult(t, old)
	}
	if t.Inline {
		return remote.Write(t.Data, 0, &s.carry) == nil
	}
	if plain := remote.Plain(); plain != nil && op == mlx5.OpRead {
		return q.moveDirect(op, t, plain, 0)
	}
	// The remote key does the work, on each plain piece of the local list.
	simple, overlaps := true, false
	q.eachPlain(op, t, func(local []byte, _ uint64) bool {
		simple, overlaps = simple && local != nil, overlaps || local != nil && remote.Overlaps(local)
		return true
	})
	if simple && (!overlaps || len(t.Data) == mlx5.Octoword) {
		return q.eachPlain(op, t, func(local []byte, off uint64) bool {
			if op == mlx5.OpRead {
				return local != nil && remote.Read(local, off, false) == nil
			}
			return local != nil && remote.Write(local, off, &s.carry) == nil
		})
	}
	if plain := remote.Plain(); plain != nil && !overlaps {
		// Gathering in one piece suits a local key that transforms in place.
		return q.gather(plain, t, 0, false) == nil
	}
	if !overlaps {
		return false
	}
	// In place and in pieces: no block may be written before it has been read whole.
	whole := make([]byte, t.Len)
	if op == mlx5.OpRead {
		return remote.Read(whole, 0, false) == nil && q.moveDirect(op, t, whole, 0)
	}
	return q.gather(whole, t, 0, false) == nil && remote.Write(whole, 0, &s.carry) == nil
}

// eachPlain visits the memory of a transfer's local entries, or nil for one
// that is not a single untransformed piece, until visit returns false.
func (q *QP) eachPlain(op mlx5.Opcode, t *mlx5.Transfer, visit func(local []byte, off uint64) bool) bool {
	right := keys.LocalRead
	if op == mlx5.OpRead {
		right = keys.LocalWrite
	}
	var off uint64
	for list := t.Data; len(list) > 0; list = list[mlx5.Octoword:] {
		e := mlx5.ParseSGE(list)
		var a keys.Access
		if q.dev.keys.Open(&a, e.Key, e.Addr, uint64(e.Len), right, q.user) != nil {
			visit(nil, off)
			return false
		}
		ok := visit(a.Plain(), off)
		if a.Close(); !ok {
			return false
		}
		off += uint64(e.Len)
	}
	return true
}
