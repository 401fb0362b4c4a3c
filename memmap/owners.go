package memmap

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
)

// NewPeerDomain returns the domain of the memory at the other end of conn. A
// buffer in it is Len bytes at Offset of the [verbena.Remote] in Context. It can
// be pulled into and pushed from the memory that m covers.
func NewPeerDomain(m *Map, conn *verbena.Conn) *Domain {
	by := func(move func(context.Context, verbena.Span, verbena.Remote) error) func(context.Context, Buffer, []byte) error {
		return func(ctx context.Context, b Buffer, local []byte) error {
			remote, ok := b.Context.(verbena.Remote)
			if !ok {
				return invalid("a peer's buffer needs a verbena.Remote as its Context, not %T", b.Context)
			}
			if b.Offset > remote.Len || uint64(len(local)) > remote.Len-b.Offset {
				return invalid("%d bytes at offset %d are outside the peer's %d", len(local), b.Offset, remote.Len)
			}
			span, err := m.Resolve(Buffer{Bytes: local}, conn.QP())
			if err != nil {
				return err
			}
			remote.Addr, remote.Len = remote.Addr+b.Offset, uint64(len(local))
			return move(ctx, span, remote)
		}
	}
	return NewDomain("peer", Ops{Pull: by(conn.Read), Push: by(conn.Write)})
}

// NewXTSDomain returns a domain whose buffers are encrypted as they leave and
// decrypted as they arrive. For each [Map.Transfer] it lends a key from pool, which
// must hold [mkey.Crypto] keys of m's PD. The key has m's rights.
//
// A buffer in it is Bytes that m covers, and their Offset on the volume, a
// multiple of the block size. The volume's first block has the tweak in xts.
func NewXTSDomain(m *Map, pool *mkey.Pool, xts mkey.XTS) *Domain {
	xts.Tag = slices.Clone(xts.Tag)
	l := &keyLender{m: m, pool: pool, xts: xts}
	return NewDomain("xts", Ops{Transfer: l.transfer})
}

type keyLender struct {
	m    *Map
	pool *mkey.Pool
	xts  mkey.XTS

	mu sync.Mutex
	// overdue holds the keys that requests were still using when their loans ended.
	overdue []*mkey.Key
}

const keyRights = verbena.LocalWrite | verbena.RemoteRead | verbena.RemoteWrite

func (l *keyLender) transfer(b Buffer, _ *Domain, qp *verbena.QP, use func(Loan) error) (err error) {
	xts := l.xts
	if xts.BlockSize <= 0 || b.Offset%uint64(xts.BlockSize) != 0 {
		return invalid("offset %d is not a multiple of the block size %d", b.Offset, xts.BlockSize)
	}
	var carry uint64
	xts.Tweak, carry = bits.Add64(xts.Tweak, b.Offset/uint64(xts.BlockSize), 0)
	xts.TweakHigh += carry
	memory, err := l.m.Resolve(Buffer{Bytes: b.Bytes}, qp)
	if err != nil {
		return err
	}

	l.collect()
	var key [1]*mkey.Key
	if err := l.pool.Get(key[:]); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.giveBack(key[0])) }()
	setup, span, err := key[0].Configure(mkey.Config{Spans: []verbena.Span{memory}, Access: l.m.shared.access & keyRights, XTS: &xts})
	if err != nil {
		return err
	}
	return use(Loan{Setup: []verbena.Request{setup}, Span: span})
}

func (l *keyLender) giveBack(key *mkey.Key) error {
	err := l.pool.Put(key)
	if errors.Is(err, verbena.ErrBusy) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.overdue = append(l.overdue, key)
	}
	return err
}

func (l *keyLender) collect() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.overdue = slices.DeleteFunc(l.overdue, func(key *mkey.Key) bool { return !errors.Is(l.pool.Put(key), verbena.ErrBusy) })
}
