package memmap

import (
	"bytes"
	"context"
	"crypto/aes"
	"errors"
	"math/rand/v2"
	"testing"

	"golang.org/x/crypto/xts"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func usable(pd *verbena.PD) bool { return errOf(pd.Register(make([]byte, 1), 0)) == nil }

func TestSharedPD(t *testing.T) {
	dev := openDevice(t)
	pd := must(GetPD(dev, nil))
	if other := must(GetPD(openDevice(t), nil)); must(GetPD(dev, nil)) != pd || other == pd {
		t.Fatal("there must be one PD for each device")
	}
	for range 3 {
		PutPD(pd)
	}
	PutPD(must(dev.NewPD()))
	if must(GetPD(dev, nil)) != pd || !usable(pd) {
		t.Fatal("the PD must outlast its users")
	}

	listDevices = func() []verbena.DeviceInfo { return nil }
	defer func() { listDevices = verbena.Devices }()
	if wantErr(t, errOf(GetPD(dev, nil)), verbena.ErrNoDevice); !usable(pd) {
		t.Error("the PD was freed under its user")
	}
	if PutPD(pd); usable(pd) {
		t.Error("the PD of an unplugged device was kept")
	}

	listDevices = verbena.Devices
	PutPD(must(GetPD(dev, nil)))
	dev.Close()
	wantErr(t, errOf(GetPD(dev, nil)), verbena.ErrClosed)
}

func TestPDHooks(t *testing.T) {
	dev := openDevice(t)
	own, returned := must(dev.NewPD()), 0
	hooks := &Hooks{
		GetPD: func(*verbena.Device) (*verbena.PD, error) { return own, nil },
		PutPD: func(*verbena.PD) { returned++ },
	}
	if first, second := must(GetPD(dev, hooks)), must(GetPD(dev, hooks)); first != own || second != own {
		t.Fatal("the hook's PD was not used")
	}
	wantErr(t, errOf(GetPD(dev, nil)), ErrHooksDiffer)
	for i, want := range []int{0, 1, 1} {
		if PutPD(own); returned != want || !usable(own) {
			t.Errorf("after %d puts the PD came back %d times", i+1, returned)
		}
	}
	wantErr(t, errOf(GetPD(openDevice(t), hooks)), verbena.ErrInvalid)
}

func TestDomainOfPD(t *testing.T) {
	pd := openPD(t)
	d := GetDomain(pd)
	if GetDomain(pd) != d || d.PD() != pd || d.Name() != "rdma" {
		t.Fatalf("got domain %+v", d)
	}
	wantErr(t, errors.Join(PutDomain(d), PutDomain(d), PutDomain(nil)), nil)
	wantErr(t, PutDomain(d), ErrUnknownDomain)
	wantErr(t, PutDomain(NewDomain("other", Ops{})), ErrUnknownDomain)
}

func TestOps(t *testing.T) {
	p, ctx := verbenatest.NewPair(t, nil), t.Context()
	m, qp, device := open(t, p.Client.PD, 0, nil), p.Client.Conn.QP(), p.Client.Alloc(64)
	use := func(Loan) error { return nil }

	b := Buffer{Domain: NewDomain("idle", Ops{}), Len: 4}
	b.Invalidate()
	for _, err := range []error{
		errOf(m.Resolve(b, qp)), m.Transfer(b, qp, use), b.Pull(ctx, make([]byte, 4)), b.Push(ctx, make([]byte, 4)), b.Zero(ctx),
	} {
		wantErr(t, err, verbena.ErrUnsupported)
	}

	var calls string
	b = Buffer{Context: device, Offset: 8, Len: 4, Domain: NewDomain("device", Ops{
		Translate: func(b Buffer, to *Domain, on *verbena.QP) (verbena.Span, error) {
			if to.PD() != p.Client.PD || on != qp {
				t.Error("the owner was not told who asks")
			}
			return b.Context.(*verbena.Region).Slice(int(b.Offset), int(b.Offset)+4), nil
		},
		Zero:       func(context.Context, Buffer) error { calls += "zero "; return nil },
		Invalidate: func(Buffer) { calls += "invalidate" },
	})}
	wantErr(t, b.Zero(ctx), nil)
	if b.Invalidate(); must(m.Resolve(b, qp)) != device.Slice(8, 12) || calls != "zero invalidate" {
		t.Errorf("the owner saw %q", calls)
	}
	wantErr(t, errOf(m.Resolve(b, p.Server.Conn.QP())), verbena.ErrInvalid)
	b.Len = 8
	wantErr(t, errOf(m.Resolve(b, qp)), verbena.ErrInvalid)

	plain, got := pages(1), make([]byte, 4)
	register(t, plain)
	b = Buffer{Bytes: plain[:4]}
	wantErr(t, errors.Join(b.Push(ctx, []byte("text")), b.Pull(ctx, got), b.Zero(ctx)), nil)
	wantErr(t, b.Pull(ctx, got[:3]), verbena.ErrInvalid)
	wantErr(t, m.Transfer(b, qp, func(l Loan) error {
		if string(got) != "text" || string(l.Span.Bytes()) != "\x00\x00\x00\x00" || l.Span != must(m.Resolve(b, qp)) {
			t.Errorf("pulled %q, and left %q", got, l.Span.Bytes())
		}
		return errHook
	}), errHook)
}

func TestPeerDomain(t *testing.T) {
	p, ctx, local := verbenatest.NewPair(t, nil), t.Context(), pages(1)
	register(t, local)
	theirs := p.Server.Alloc(64)
	b := Buffer{Domain: NewPeerDomain(open(t, p.Client.PD, verbena.LocalWrite, nil), p.Client.Conn), Context: theirs.Remote(), Offset: 60, Len: 4}
	copy(local, "text")
	wantErr(t, errors.Join(b.Push(ctx, local[:4]), b.Pull(ctx, local[4:8])), nil)
	if string(theirs.Bytes()[60:]) != "text" || string(local[:8]) != "texttext" {
		t.Errorf("the peer has %q, and we have %q", theirs.Bytes()[60:], local[:8])
	}
	wantErr(t, b.Pull(ctx, make([]byte, 4)), ErrNotRegistered)
	b.Offset++
	wantErr(t, b.Pull(ctx, local[:4]), verbena.ErrInvalid)
	wantErr(t, p.Client.Conn.Err(), nil)
}

func TestXTSDomain(t *testing.T) {
	const blockSize, firstTweak, block = 512, 1000, 3
	p, ctx, plain, key := verbenatest.NewPair(t, nil), t.Context(), pages(1), make([]byte, 64)
	random := rand.NewChaCha8([32]byte{1})
	must(random.Read(key))
	must(random.Read(plain))
	register(t, plain)
	original, volume, conn := bytes.Clone(plain), p.Server.Alloc(PageSize), p.Client.Conn
	m := open(t, p.Client.PD, readWrite, nil)
	pool := must(mkey.NewPool(p.Client.PD, mkey.PoolConfig{Kind: mkey.Crypto, Keys: 1}))
	domain := NewXTSDomain(m, pool, mkey.XTS{DEK: must(mkey.NewDEK(p.Client.PD, key, nil)), BlockSize: blockSize, Tweak: firstTweak})
	b := Buffer{Domain: domain, Bytes: plain, Offset: block * blockSize}

	var lent verbena.Remote
	by := func(op verbena.Opcode) func(Loan) error {
		return func(l Loan) error {
			wantErr(t, m.Transfer(b, conn.QP(), nil), mkey.ErrExhausted)
			lent = l.Span.Remote()
			return conn.Do(ctx, append(l.Setup, verbena.Request{Op: op, Local: l.Span, Remote: volume.Remote()})...)
		}
	}
	wantErr(t, m.Transfer(b, conn.QP(), by(verbena.OpWrite)), nil)
	cipher, want := must(xts.NewCipher(aes.NewCipher, key)), bytes.Clone(original)
	for at := 0; at < len(want); at += blockSize {
		cipher.Encrypt(want[at:at+blockSize], want[at:at+blockSize], uint64(firstTweak+block+at/blockSize))
	}
	if !bytes.Equal(volume.Bytes(), want) {
		t.Error("the peer did not get the ciphertext")
	}
	clear(plain)
	if wantErr(t, m.Transfer(b, conn.QP(), by(verbena.OpRead)), nil); !bytes.Equal(plain, original) {
		t.Error("the plain text did not come back")
	}

	wantErr(t, m.Transfer(b, conn.QP(), func(Loan) error { return errHook }), errHook)
	wantErr(t, m.Transfer(Buffer{Domain: domain, Bytes: plain, Offset: 1}, conn.QP(), nil), verbena.ErrInvalid)
	wantErr(t, p.Server.Conn.Read(ctx, volume.Span(), lent), verbena.StatusRemoteAccess)
	wantErr(t, pool.Close(), nil)
}
