package keys

import (
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
)

// tb is what testing.TB and rapid.T share.
type tb interface {
	Helper()
	Fatalf(string, ...any)
}

var me = User{PD: 7, QPN: 0x123}

const everything = driver.LocalWrite | driver.RemoteAccess | driver.WindowBind

// A rig drives a table with the bytes of WQEs and commands.
type rig struct {
	tb
	*Table
}

func newRig(t tb, cfg Config) rig { return rig{t, NewTable(cfg, rand.New(rand.NewPCG(1, 2)).Uint32)} }

func (r rig) want(got, want *Fault) {
	r.Helper()
	if got != want {
		r.Fatalf("got fault %v, want %v", got, want)
	}
}

func (r rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatalf("%v", err)
	}
}

// region registers the buffers at address zero.
func (r rig) region(access driver.Access, buffers ...[]byte) uint32 {
	key, err := r.AddRegion(RegionConfig{PD: me.PD, Buffers: buffers, Access: access})
	r.must(err)
	return key
}

func (r rig) run(in mlx5.Input, err error) mlx5.Output {
	r.Helper()
	r.must(err)
	out := in.NewOutput()
	r.Command(me.PD, in, out)
	return out
}

func (r rig) ok(in mlx5.Input, err error) mlx5.Output {
	r.Helper()
	out := r.run(in, err)
	r.must(out.Err())
	return out
}

func (r rig) indirect(crypto, signature bool) uint32 {
	ctx := mlx5.PoolKey(me.PD, crypto, signature, &mlx5.Caps{})
	return r.ok(mlx5.CreateKey(&ctx, nil)).Key(mlx5.PoolTag)
}

func (r rig) newPSV() uint32 { return r.ok(mlx5.CreatePSV(me.PD, 1)).PSV(0) }

func (r rig) dek(material []byte) uint32 {
	d, err := mlx5.DEKFor(me.PD, len(material))
	r.must(err)
	return r.ok(mlx5.CreateDEK(&d, material)).ObjectID()
}

func (r rig) wqe(post func(*mlx5.SendQueue, *[mlx5.MaxWQE]byte) (*mlx5.Slot, error)) mlx5.WQE {
	r.Helper()
	ring := func() mlx5.Ring { return mlx5.Ring{Pages: []*mlx5.Page{{}}, Size: mlx5.PageSize} }
	q, scratch := mlx5.SendQueue{Ring: ring(), Slots: ring(), Available: 64}, new([mlx5.MaxWQE]byte)
	_, err := post(&q, scratch)
	r.must(err)
	return q.Ring.WQE(0, scratch)
}

func (r rig) encode(u mlx5.UMR) mlx5.WQE {
	r.Helper()
	return r.wqe(func(q *mlx5.SendQueue, s *[mlx5.MaxWQE]byte) (*mlx5.Slot, error) { return q.PostUMR(&u, 0, 0, s) })
}

func (r rig) exec(u mlx5.UMR) *Fault { return r.Execute(r.encode(u), me) }

func (r rig) setPSV(p mlx5.SetPSV) *Fault {
	return r.Execute(r.wqe(func(q *mlx5.SendQueue, s *[mlx5.MaxWQE]byte) (*mlx5.Slot, error) { return q.PostSetPSV(p, 0, 0, s) }), me)
}

// list returns SPDK's request for a layout, which also arms a new key.
func list(key uint32, entries ...mlx5.SGE) mlx5.UMR {
	u := mlx5.UMR{Key: key, Mask: mlx5.MaskFree | mlx5.MaskLength | mlx5.MaskSigErrorCount, Entries: entries}
	u.Context = mlx5.KeyContext{Length: u.LayoutLen(), SigErrorCount: true}
	return u
}

func sge(key uint32, addr, n int) mlx5.SGE {
	return mlx5.SGE{Key: key, Addr: uint64(addr), Len: uint32(n)}
}

func (r rig) whole(buf []byte) mlx5.SGE { return sge(r.region(driver.LocalWrite, buf), 0, len(buf)) }

// transforming makes the key of a case, and returns the request that gives it a layout.
func (r rig) transforming(c *keyref.Case, entries ...mlx5.SGE) mlx5.UMR {
	u := list(r.indirect(c.HasCrypto, c.HasSignature), entries...)
	u.HasCrypto, u.Crypto, u.HasSignature, u.Signature = c.HasCrypto, c.Crypto, c.HasSignature, c.Signature
	if c.HasCrypto {
		lo, hi := mlx5.ParseTweak(c.Crypto.Tweak, false)
		u.Crypto.DEK, u.Crypto.Tweak = r.dek(c.Key), mlx5.PutTweak(lo, hi, r.cfg.BigEndianTweak)
	}
	for _, d := range []*mlx5.SigDomain{&u.Signature.Wire, &u.Signature.Memory} {
		if d.Signed() && d.PSV == 0 {
			d.PSV = r.newPSV()
		}
	}
	return u
}

func (r rig) configured(c *keyref.Case, buf []byte) uint32 {
	r.Helper()
	u := r.transforming(c, r.whole(buf))
	r.want(r.exec(u), nil)
	return u.Key
}

func (r rig) probe(key uint32, addr, n int, right Right, u User) *Fault {
	var a Access
	defer a.Close()
	return r.Open(&a, key, uint64(addr), uint64(n), right, u)
}

// A transfer moves b in packets, and opens its key again for each.
type transfer struct {
	key       uint32
	addr, mtu int
	right     Right
	// repeat, if set, says how many packets to go back and read again after each one.
	repeat func() int
	errors []mlx5.SigError
}

func (r rig) move(x *transfer, b []byte) *Fault {
	if x.mtu == 0 {
		x.mtu = len(b)
	}
	var carry Carry
	packet := func(off int, repeat bool) *Fault {
		var a Access
		f := r.Open(&a, x.key, uint64(x.addr), uint64(len(b)), x.right, me)
		if f != nil {
			return f
		}
		defer a.Close()
		if part := b[off:min(off+x.mtu, len(b))]; x.right.writes() {
			f = a.Write(part, uint64(off), &carry)
		} else {
			f = a.Read(part, uint64(off), repeat)
		}
		if e := a.TakeSigError(); e != nil {
			x.errors = append(x.errors, *e)
		}
		return f
	}
	for off := 0; off < len(b); off += x.mtu {
		f := packet(off, false)
		if x.repeat != nil && f == nil {
			for again := max(0, off+x.mtu-x.repeat()*x.mtu); again <= off && f == nil; again += x.mtu {
				f = packet(again, true)
			}
		}
		if f != nil {
			return f
		}
	}
	return nil
}

func (r rig) read(key uint32, addr, n int) []byte {
	r.Helper()
	b := make([]byte, n)
	r.want(r.move(&transfer{key: key, addr: addr, right: RemoteRead}, b), nil)
	return b
}

func (r rig) write(key uint32, addr int, b []byte) *Fault {
	return r.move(&transfer{key: key, addr: addr, right: RemoteWrite}, b)
}

func (r rig) equal(got, want []byte) {
	r.Helper()
	if len(got) != len(want) {
		r.Fatalf("got %d bytes, want %d", len(got), len(want))
	}
	for i := range got {
		if got[i] != want[i] {
			r.Fatalf("byte %d of %d is %#x, want %#x", i, len(got), got[i], want[i])
		}
	}
}
