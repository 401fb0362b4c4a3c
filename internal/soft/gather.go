package soft

import (
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// checkList checks every entry of a scatter/gather list, so that a bad one
// stops the transfer before its first byte.
func (q *QP) checkList(list []byte, right keys.Right, user keys.User) *keys.Fault {
	for ; len(list) > 0; list = list[mlx5.Octoword:] {
		if e := mlx5.ParseSGE(list); e.Len > 0 {
			var a keys.Access
			if f := q.dev.keys.Open(&a, e.Key, e.Addr, uint64(e.Len), right, user); f != nil {
				return f
			}
			a.Close()
		}
	}
	return nil
}

// pusher returns the way to copy to the peer, if that is another process.
func (q *QP) pusher() *mem.Pusher {
	if q.link == nil || q.link.Kind != link.SHM {
		return nil
	}
	return &q.sender.pusher
}

// gather fills dst from a transfer's data, starting off bytes in.
func (q *QP) gather(dst []byte, t *mlx5.Transfer, off uint64, repeat bool) *keys.Fault {
	if t.Inline {
		copy(dst, t.Data[off:])
		return nil
	}
	for list := t.Data; len(dst) > 0; list = list[mlx5.Octoword:] {
		e := mlx5.ParseSGE(list)
		size := uint64(e.Len)
		if off >= size {
			off -= size
			continue
		}
		n := min(uint64(len(dst)), size-off)
		if !q.dev.keys.Load(dst[:n], e, off, q.user.PD, q.pusher(), false) {
			var a keys.Access
			if f := q.dev.keys.Open(&a, e.Key, e.Addr, size, keys.LocalRead, q.user); f != nil {
				return f
			}
			if f := q.finish(&a, a.Read(dst[:n], off, repeat)); f != nil {
				return f
			}
		}
		dst, off = dst[n:], 0
	}
	return nil
}

// scatter stores src in a list that is long enough, starting off bytes in. If
// last is set, the message ends with src, however much of the list is left.
func (q *QP) scatter(list, src []byte, off uint64, last bool, user keys.User, carry *keys.Carry) *keys.Fault {
	for ; len(src) > 0; list = list[mlx5.Octoword:] {
		e := mlx5.ParseSGE(list)
		size := uint64(e.Len)
		if off >= size {
			off -= size
			continue
		}
		var a keys.Access
		if f := q.dev.keys.Open(&a, e.Key, e.Addr, size, keys.LocalWrite, user); f != nil {
			return f
		}
		n := min(uint64(len(src)), size-off)
		f := a.Write(src[:n], off, carry)
		if f == nil && last && off+n < size {
			f = a.Finish(off+n, carry)
		}
		if f = q.finish(&a, f); f != nil {
			return f
		}
		src, off = src[n:], 0
	}
	return nil
}

// finish ends an access that moved data, and passes its outcome on. A signature
// mismatch fails nothing: it goes on the send CQ, ahead of the work's completion.
func (q *QP) finish(a *keys.Access, f *keys.Fault) *keys.Fault {
	if e := a.TakeSigError(); e != nil {
		// If it is lost to an overrun, so is every completion after it.
		q.sendCQ.pushSigError(e)
		q.drainIfPipelined()
	}
	a.Close()
	return f
}
