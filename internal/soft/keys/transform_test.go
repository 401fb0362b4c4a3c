package keys

import (
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
	"github.com/verbena-rdma/verbena/internal/testenv/vectors"
)

// layOut gives u a layout over buf, through a vector region and perhaps a nested key.
func layOut(t *rapid.T, r rig, u *mlx5.UMR, l keyref.Layout, buf []byte) {
	cut := rapid.IntRange(0, len(buf)).Draw(t, "cut")
	key := r.region(driver.LocalWrite, buf[:cut], buf[cut:])
	if rapid.Bool().Draw(t, "nested") {
		inner := list(r.indirect(false, false), sge(key, 0, 1), sge(key, 1, len(buf)-1))
		r.want(r.exec(inner), nil)
		key = inner.Key
	}
	for _, p := range l.Pieces {
		if l.Rounds == 1 {
			u.Entries = append(u.Entries, sge(key, p.Offset, p.Len))
		} else {
			u.Strides = append(u.Strides, mlx5.Stride{Key: key, Addr: uint64(p.Offset), Count: uint32(p.Len), Step: uint32(p.Step)})
		}
	}
	u.Rounds = uint32(l.Rounds)
	u.Context.Length = u.LayoutLen()
	r.want(r.exec(*u), nil)
}

func TestAgreesWithReference(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, c := newRig(t, Config{BigEndianTweak: rapid.Bool().Draw(t, "big-endian")}), keyref.Draw(t)
		l := keyref.DrawLayout(t, len(c.Memory))
		buf, u := make([]byte, l.Size), r.transforming(c)
		layOut(t, r, &u, l, buf)
		mtu := rapid.OneOf(rapid.IntRange(100, 5000), rapid.SampledFrom([]int{0, 256, 512, 1024, 4096}))
		move := func(x transfer, b []byte) []byte {
			x.key, x.mtu = u.Key, mtu.Draw(t, "mtu")
			if r.want(r.move(&x, b), nil); len(x.errors) > 0 {
				t.Fatalf("signature errors in good data: %+v", x.errors)
			}
			return b
		}

		move(transfer{right: RemoteWrite}, c.Wire)
		r.equal(buf, l.Scatter(c.Memory))
		repeat := func() int { return rapid.IntRange(0, 3).Draw(t, "repeat") }
		r.equal(move(transfer{right: RemoteRead, repeat: repeat}, make([]byte, len(c.Wire))), c.Wire)

		// Any tail can be read alone, also from a key that has moved nothing yet.
		r.want(r.exec(u), nil)
		from := rapid.IntRange(0, len(c.Wire)-1).Draw(t, "from")
		if c.HasCrypto {
			from &^= 15
		}
		r.equal(move(transfer{right: LocalRead, addr: from}, make([]byte, len(c.Wire)-from)), c.Wire[from:])

		if !c.HasSignature {
			return
		}
		// One flipped bit on the checked side is reported once.
		x := transfer{key: u.Key, mtu: mtu.Draw(t, "mtu"), right: RemoteWrite}
		wire, memory := slices.Clone(c.Wire), slices.Clone(c.Memory)
		flipped := wire
		if c.Signature.Memory.Signed() {
			flipped, x.right, x.repeat = memory, RemoteRead, repeat
		}
		at := rapid.IntRange(0, len(flipped)-1).Draw(t, "flip")
		if flipped[at] ^= 4; c.HasCrypto && c.Signature.Wire.Type.IsDIF() || c.HasCrypto && c.Signature.Memory.Type.IsDIF() {
			return // a garbled AES block passes a 16-bit guard now and then
		}
		copy(buf, l.Scatter(memory))
		if r.want(r.move(&x, wire), nil); len(x.errors) != 1 || x.errors[0].Key != u.Key {
			t.Fatalf("got errors %+v, want one", x.errors)
		}
	})
}

// Whatever range is asked for, an open transfer completes inside its key.
func TestAnyRangeIsRefusedOrCompletes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, c := newRig(t, Config{}), keyref.Draw(t)
		if c.HasCrypto && !c.Signature.SameStructure() && (!c.Signature.Wire.Signed() || !c.Signature.Memory.Signed()) {
			c.Crypto.Order = mlx5.Order(rapid.IntRange(0, 3).Draw(t, "any order"))
		}
		buf := slices.Clone(c.Memory)
		key := r.configured(c, buf)
		for range 20 {
			grain := rapid.SampledFrom([]int{1, 4, 16, 512, 516, 520}).Draw(t, "grain")
			from := rapid.IntRange(0, len(c.Wire)/grain).Draw(t, "from") * grain
			n := rapid.IntRange(1, len(c.Wire)/grain+1).Draw(t, "n") * grain
			right := rapid.SampledFrom([]Right{RemoteRead, RemoteWrite, LocalWrite}).Draw(t, "right")
			opened, before := r.probe(key, from, n, right, me), slices.Clone(buf)
			f := r.move(&transfer{key: key, addr: from, right: right, mtu: rapid.IntRange(64, 5000).Draw(t, "mtu")}, make([]byte, n))
			if right != LocalWrite || f != faultLength {
				r.want(f, opened)
			}
			if opened != nil {
				r.equal(buf, before)
			} else if from+n > len(c.Wire) {
				t.Fatalf("%d bytes at %d passed the end, %d", n, from, len(c.Wire))
			}
		}
	})
}

func xtsCase(order mlx5.Order, unit uint32, data []byte) *keyref.Case {
	c := &keyref.Case{HasCrypto: true, Key: keyref.Bytes(1, 64), Crypto: mlx5.CryptoBSF{Order: order, BlockSize: unit}}
	c.Fill(data)
	return c
}

func TestXTSVectorsInBothTweakOrders(t *testing.T) {
	for _, v := range vectors.Load(t).XTS {
		r := newRig(t, Config{BigEndianTweak: v.TweakMode == "be"})
		for order, want := range map[mlx5.Order]vectors.Digest{mlx5.EncryptThenSign: v.Encrypted, mlx5.SignThenDecrypt: v.Decrypted} {
			u := list(r.indirect(true, false), r.whole(v.Data()))
			u.HasCrypto = true
			u.Crypto = mlx5.CryptoBSF{Order: order, BlockSize: uint32(v.BlockSize), Tweak: [16]byte(v.TweakField), DEK: r.dek(v.Key())}
			r.want(r.exec(u), nil)
			if err := want.Check(r.read(u.Key, 0, v.Length)); err != nil {
				t.Errorf("%s, order %d: %v", v.Name, order, err)
			}
		}
	}
}

func TestXTSInPlace(t *testing.T) {
	r := newRig(t, Config{})
	for _, unit := range []uint32{520, 4096} {
		c := xtsCase(mlx5.EncryptThenSign, unit, keyref.Bytes(2, 8*int(unit)))
		for _, mtu := range []int{0, 1024} {
			buf := slices.Clone(c.Memory)
			key := r.configured(c, buf)
			r.want(r.move(&transfer{key: key, right: LocalRead, mtu: mtu}, buf), nil)
			r.equal(buf, c.Wire)
			r.want(r.move(&transfer{key: key, right: LocalWrite, mtu: mtu}, buf), nil)
			r.equal(buf, c.Memory)
		}
	}
}

func TestXTSLengths(t *testing.T) {
	r := newRig(t, Config{})
	for _, tc := range []struct {
		unit, n int
		want    *Fault
	}{{512, 128, nil}, {512, 47, faultLength}, {520, 496, nil}, {520, 512, faultLength}, {520, 528, faultLength}, {520, 1040, nil}} {
		c := xtsCase(mlx5.EncryptThenSign, uint32(tc.unit), keyref.Bytes(3, 4*tc.unit))
		buf := make([]byte, len(c.Memory))
		key := r.configured(c, buf)
		r.want(r.probe(key, 0, tc.n, RemoteRead, me), tc.want)
		r.want(r.probe(key, 0, tc.n, RemoteWrite, me), tc.want)

		// A receive is judged where its message ends.
		var a Access
		var carry Carry
		r.want(r.Open(&a, key, 0, uint64(len(buf)-1), LocalWrite, me), nil)
		r.want(a.Write(c.Wire[:tc.n], 0, &carry), nil)
		if r.want(a.Finish(uint64(tc.n), &carry), tc.want); tc.want == nil {
			r.equal(buf, append(c.Memory[:tc.n], make([]byte, len(buf)-tc.n)...))
		}
	}
}

func TestXTSAcrossRequests(t *testing.T) {
	r, c := newRig(t, Config{}), xtsCase(mlx5.DecryptThenSign, 4096, keyref.Bytes(4, 8192))
	buf := make([]byte, 8192)
	key := r.configured(c, buf)
	r.want(r.write(key, 5120, c.Wire[5120:]), nil)
	r.want(r.write(key, 0, c.Wire[:5120]), nil)
	r.equal(buf, c.Memory)
	r.want(r.write(key, 8, c.Wire[8:4096]), faultStart)

	r.equal(r.read(key, 16, 32), c.Wire[16:48])
	c.Fill(keyref.Bytes(5, 8192))
	copy(buf, c.Memory)
	r.equal(r.read(key, 16, 32), c.Wire[16:48]) // not the unit that the last read left
}

func TestDEKRules(t *testing.T) {
	r, c := newRig(t, Config{}), xtsCase(mlx5.EncryptThenSign, 512, keyref.Bytes(6, 512))
	c.Key = append(c.Key, "key tag!"...)
	u := r.transforming(c, r.whole(c.Memory))
	r.want(r.exec(list(u.Key, u.Entries...)), nil)
	r.want(r.probe(u.Key, 0, 512, LocalRead, me), faultNoCrypto)
	r.want(r.exec(u), nil)
	r.want(r.probe(u.Key, 0, 512, LocalRead, me), faultKeyTag)
	u.Crypto.KeyTag = [8]byte(c.Key[64:])
	r.want(r.exec(u), nil)
	r.equal(r.read(u.Key, 0, 512), c.Wire)

	var a Access
	r.want(r.Open(&a, u.Key, 0, 512, LocalRead, me), nil)
	r.ok(mlx5.DestroyDEK(u.Crypto.DEK), nil)
	r.want(a.Read(make([]byte, 512), 0, false), faultDEK)
	r.want(r.probe(u.Key, 0, 512, LocalRead, me), faultDEK)

	u.Key = r.indirect(false, true)
	r.want(r.exec(u), faultCapacity)
}

func TestWrappedDEK(t *testing.T) {
	// RFC 3394, section 4.6.
	wrapped, _ := hex.DecodeString("28c9f404c4b810f4cbccb35cfb87f8263f5786e2d80ed326cbc7f0e71a99f43bfb988b9b7a02dd21")
	plain, _ := hex.DecodeString("00112233445566778899aabbccddeeff000102030405060708090a0b0c0d0e0f")
	kek, _ := hex.DecodeString("000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f")
	r := newRig(t, Config{WrappedDEKs: true, ImportKey: kek})
	if err := r.run(mlx5.CreateDEK(&mlx5.DEK{PD: me.PD}, plain)).Err(); err == nil {
		t.Error("plain material was accepted")
	}
	data := keyref.Bytes(7, 512)
	u := list(r.indirect(true, false), r.whole(data))
	u.HasCrypto, u.Crypto = true, mlx5.CryptoBSF{BlockSize: 512, DEK: r.ok(mlx5.CreateDEK(&mlx5.DEK{PD: me.PD}, wrapped)).ObjectID()}
	r.want(r.exec(u), nil)
	r.equal(r.read(u.Key, 0, 512), keyref.XTS(plain, data, 512, [16]byte{}, true))
}

func crcCase(psv uint32, init, checkGen bool, n int) *keyref.Case {
	return &keyref.Case{HasSignature: true, Signature: mlx5.SignatureBSF{
		CheckMask: mlx5.FieldAll, DataLen: uint32(n),
		Wire: mlx5.SigDomain{Type: mlx5.TransactionCRC32C, Seed: 0xffffffff, PSV: psv, Init: init, CheckGen: checkGen},
	}}
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func TestCRCChain(t *testing.T) {
	r, data := newRig(t, Config{}), keyref.Bytes(8, 3000)
	psv := r.newPSV()
	var keys [3]uint32
	for i := range keys {
		keys[i] = r.configured(crcCase(psv, i == 0, i == 2, 1000), data[i*1000:][:1000])
	}
	check := func(order ...int) {
		t.Helper()
		for _, i := range order {
			r.equal(r.read(keys[i], 0, 1000), data[i*1000:][:1000])
		}
		r.equal(r.read(keys[2], 1000, 4), binary.LittleEndian.AppendUint32(nil, crc32.Checksum(data, castagnoli)))
	}
	check(0, 1, 2)
	check(2) // whole keys again
	check(1, 1, 2)
	data[1500]++
	check(1, 2)
	data[0]++
	r.read(keys[0], 0, 10) // abandoned
	check(0, 1, 2)

	r.want(r.setPSV(mlx5.SetPSV{Index: psv, Value: uint64(^crc32.Checksum(data[:2000], castagnoli)) << 32}), nil)
	check(2)
	r.ok(mlx5.DestroyPSV(psv), nil)
	r.want(r.probe(keys[0], 0, 1, LocalRead, me), faultPSV)
	r.want(r.setPSV(mlx5.SetPSV{Index: psv}), faultPSV)
}

func TestMessageEndsBeforeItsCRC(t *testing.T) {
	r := newRig(t, Config{})
	var a Access
	var carry Carry
	r.want(r.Open(&a, r.configured(crcCase(0, true, true, 100), make([]byte, 100)), 0, 104, LocalWrite, me), nil)
	r.want(a.Write(make([]byte, 100), 0, &carry), nil)
	r.want(a.Finish(100, &carry), faultUnsigned)
}

func TestSignatureErrors(t *testing.T) {
	dif := mlx5.SigDomain{Type: mlx5.BlockT10DIF, BlockSize: 512, AppTag: 0x1234, RefTag: 0xf0debc9a, IncrementRef: true}
	const good = 0x9ec6_1234_f0debc9b // of a second block of 0xa5
	for _, tc := range []struct {
		name   string
		found  uint64
		mask   uint8
		escape mlx5.Escape
		want   mlx5.SigSyndrome
	}{
		{"good", good, 0xff, 0, 0},
		{"guard first", 0, 0xff, 0, mlx5.BadGuard},
		{"then application tag", 0x9ec6 << 48, 0xff, 0, mlx5.BadAppTag},
		{"reference tag", good - 1, 0xff, 0, mlx5.BadRefTag},
		{"unchecked byte", good - 1, 0xfe, 0, 0},
		{"escape", 0xffff << 32, 0xcf, mlx5.AppEscape, 0},
		{"half an escape", 0xffff << 32, 0xcf, mlx5.AppRefEscape, mlx5.BadGuard},
		{"both escapes", 1<<48 - 1, 0xcf, mlx5.AppRefEscape, 0},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := newRig(t, Config{})
			c := &keyref.Case{HasSignature: true, Signature: mlx5.SignatureBSF{Memory: dif, CheckMask: tc.mask}}
			c.Signature.Memory.Escape = tc.escape
			c.Fill(slices.Repeat([]byte{0xa5}, 1024))
			binary.BigEndian.PutUint64(c.Memory[1032:], tc.found)
			x := transfer{key: r.configured(c, c.Memory), right: LocalRead, mtu: 300}
			var want []mlx5.SigError
			e := mlx5.SigError{Key: x.key, Syndrome: tc.want, Memory: true, Expected: good, Actual: tc.found, Offset: 1039}
			for i, armed := range []bool{true, false, true} {
				if i == 2 {
					r.want(r.exec(mlx5.UMR{Key: x.key, Mask: mlx5.MaskSigErrorCount}), nil)
				}
				if armed && tc.want != 0 {
					want = append(want, e)
				}
				if r.want(r.move(&x, make([]byte, 1024)), nil); !slices.Equal(x.errors, want) {
					t.Fatalf("read %d: got %+v, want %+v", i, x.errors, want)
				}
			}
		})
	}
}

func TestCopyMask(t *testing.T) {
	r, dif := newRig(t, Config{}), mlx5.SigDomain{Type: mlx5.BlockT10DIF, BlockSize: 512}
	c := &keyref.Case{HasSignature: true, Signature: mlx5.SignatureBSF{Memory: dif, Wire: dif, CopyMask: mlx5.FieldAppTag}}
	c.Fill(keyref.Bytes(9, 512))
	buf := slices.Clone(c.Memory)
	copy(buf[512:], "ggAArrrr")
	copy(c.Wire[514:], "AA")
	key := r.configured(c, buf)
	r.equal(r.read(key, 0, 520), c.Wire)
	r.want(r.write(key, 0, append(c.Wire[:512:512], "ggAArrrr"...)), nil)
	r.equal(buf, c.Wire)
}

func TestReconfiguredBetweenPackets(t *testing.T) {
	r, c := newRig(t, Config{}), xtsCase(mlx5.EncryptThenSign, 4096, keyref.Bytes(10, 4096))
	buf := make([]byte, 4096)
	u := r.transforming(c, r.whole(buf))
	r.want(r.exec(u), nil)
	var a Access
	var carry Carry
	r.want(r.Open(&a, u.Key, 0, 4096, RemoteWrite, me), nil)
	r.want(a.Write(c.Wire[:1024], 0, &carry), nil)
	r.want(r.exec(mlx5.UMR{Key: u.Key, Mask: mlx5.MaskSigErrorCount}), nil)
	r.want(a.Write(c.Wire[1024:2048], 1024, &carry), nil)
	u.Crypto.BlockSize = 512
	r.want(r.exec(u), nil)
	r.want(a.Write(c.Wire[2048:], 2048, &carry), faultChanged)
	r.equal(buf, make([]byte, 4096))
}
