//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"cmp"
	"math"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// keyWork is the storage behind one request that binds a window or configures a key.
type keyWork struct {
	driver.KeyWork
	umr     mlx5.UMR
	entries []mlx5.SGE
	strides []mlx5.Stride
	psvs    [2]mlx5.SetPSV

	// If the request at this place in the batch is refused, key gets its old transforms back.
	place int
	key   *indirectKey
	old   transforms
}

func (b *sendBatch) addKeyWork(r *driver.Request) *keyWork {
	k := extend(&b.keys)
	k.place, k.key, r.Key = len(b.requests)-1, nil, &k.KeyWork
	return k
}

func (b *sendBatch) undoKeys(accepted int) {
	for i := range slices.Backward(b.keys) {
		if k := &b.keys[i]; k.key != nil && k.place >= accepted {
			k.key.mu.Lock()
			k.key.transforms = k.old
			k.key.mu.Unlock()
		}
	}
}

// configure makes the UMR that rdma-core would.
func (b *sendBatch) configure(r *driver.Request, w *C.struct_vb_key_work) error {
	key := find[*indirectKey](w.mkey)
	if key == nil {
		return errStale
	}
	k := b.addKeyWork(r)
	u := &k.umr
	*u = mlx5.UMR{Key: uint32(w.key), Mask: mlx5.MaskFree | mlx5.MaskTag, Context: mlx5.KeyContext{QPN: mlx5.NoQP, Tag: uint8(w.key)}}
	k.KeyWork = driver.KeyWork{UMR: u, PSVs: k.psvs[:0]}
	if w.parts&C.VB_KEY_ACCESS != 0 {
		a := driver.Access(w.access)
		if a&^(driver.LocalWrite|driver.RemoteAccess) != 0 {
			return driver.Invalid("a key cannot have access flags %#x", uint32(a))
		}
		u.Mask |= mlx5.MaskAccess
		u.Context.Rights = pick(a&driver.LocalWrite != 0, mlx5.MayWriteLocal) | pick(a&driver.RemoteRead != 0, mlx5.MayReadRemote) |
			pick(a&driver.RemoteWrite != 0, mlx5.MayWriteRemote) | pick(a&driver.RemoteAtomic != 0, mlx5.MayAtomic)
	}
	if k.setLayout(w); u.EntryCount() > key.maxEntries {
		return mlx5.ErrTooBig
	}

	key.mu.Lock()
	defer key.mu.Unlock()
	k.key, k.old = key, key.transforms
	if w.parts&(C.VB_KEY_SIGNATURE|C.VB_KEY_CRYPTO|C.VB_KEY_RESET_SIGNATURE) != 0 {
		if err := key.setTransforms(w); err != nil {
			return err
		}
		k.putTransforms(key)
	}
	return u.Validate()
}

func (k *keyWork) setLayout(w *C.struct_vb_key_work) {
	k.entries, k.strides = k.entries[:0], k.strides[:0]
	for _, e := range w.entries[:w.count] {
		if w.parts&C.VB_KEY_LIST != 0 {
			k.entries = append(k.entries, mlx5.SGE{Addr: uint64(e.addr), Len: uint32(e.bytes_count), Key: uint32(e.lkey)})
			continue
		}
		step := min(uint64(e.bytes_count)+uint64(e.bytes_skip), math.MaxUint32)
		k.strides = append(k.strides, mlx5.Stride{Addr: uint64(e.addr), Key: uint32(e.lkey), Count: uint32(e.bytes_count), Step: uint32(step)})
	}
	if u := &k.umr; w.count > 0 {
		u.Entries, u.Strides, u.Rounds = k.entries, k.strides, uint32(w.repeat)
		u.Mask |= mlx5.MaskLength
		u.Context.Length = u.LayoutLen()
	}
}

func (k *keyWork) putTransforms(key *indirectKey) {
	u, t := &k.umr, &key.transforms
	u.HasSignature, u.Signature, u.HasCrypto, u.Crypto = t.hasSignature, t.signature, t.hasCrypto, t.crypto
	u.Mask |= mlx5.MaskBSFEnable
	u.Context.BSFEnable = t.hasSignature || t.hasCrypto
	if !t.hasSignature {
		return
	}
	u.Mask |= mlx5.MaskSigErrorCount
	u.Context.SigErrorCount = key.sigErrors%2 == 0
	for _, d := range [...]*mlx5.SigDomain{&t.signature.Memory, &t.signature.Wire} {
		if d.Signed() {
			k.PSVs = append(k.PSVs, d.StartPSV())
		}
	}
}

func (k *indirectKey) setTransforms(w *C.struct_vb_key_work) (err error) {
	t := &k.transforms
	if w.parts&C.VB_KEY_SIGNATURE != 0 && k.psvs == nil || w.parts&C.VB_KEY_CRYPTO != 0 && !k.crypto {
		return driver.Invalid("the key was not made for that transform")
	}
	if w.parts&C.VB_KEY_RESET_SIGNATURE != 0 {
		t.hasSignature = false
	}
	if w.parts&C.VB_KEY_SIGNATURE != 0 {
		t.signature, err = signatureBSF(w, k.psvs)
		t.hasSignature = t.signature.Memory.Signed() || t.signature.Wire.Signed()
	}
	if err == nil && w.parts&C.VB_KEY_CRYPTO != 0 {
		t.crypto, err = cryptoBSF(&w.crypto)
		t.hasCrypto = true
	}
	return err
}

// blockBytes returns 0, which no UMR takes, for an unknown size.
func blockBytes(size uint32) uint32 {
	return [...]uint32{512, 520, 4048, 4096, 4160, 0}[min(size, C.MLX5DV_BLOCK_SIZE_4160+1)]
}

func signatureBSF(w *C.struct_vb_key_work, psvs []uint32) (mlx5.SignatureBSF, error) {
	mem, memErr := sigDomain(&w.mem, psvs[0])
	wire, wireErr := sigDomain(&w.wire, psvs[1])
	s := mlx5.SignatureBSF{Memory: mem, Wire: wire, DataLen: mlx5.WholeKey, CheckMask: uint8(w.check_mask)}
	switch w.sig_flags {
	case 0:
		s.CopyMask = s.DefaultCopyMask()
	case C.MLX5DV_SIG_BLOCK_ATTR_FLAG_COPY_MASK:
		s.CopyMask = uint8(w.copy_mask)
	default:
		return s, driver.Invalid("unknown signature flags %#x", w.sig_flags)
	}
	return s, cmp.Or(memErr, wireErr)
}

func sigDomain(c *C.struct_vb_sig_domain, psv uint32) (mlx5.SigDomain, error) {
	if !c.present {
		return mlx5.SigDomain{}, nil
	}
	d := mlx5.SigDomain{PSV: psv, BlockSize: blockBytes(c.block_size)}
	var seed, ones uint64
	switch dif := &c.dif; {
	case c.sig_type == C.MLX5DV_SIG_TYPE_T10DIF && dif.bg_type <= C.MLX5DV_SIG_T10DIF_CSUM && dif.flags < C.MLX5DV_SIG_T10DIF_FLAG_APP_REF_ESCAPE<<1:
		d.Type, seed, ones = mlx5.BlockT10DIF+mlx5.SigType(dif.bg_type), uint64(dif.bg), math.MaxUint16
		d.AppTag, d.RefTag = uint16(dif.app_tag), uint32(dif.ref_tag)
		d.IncrementRef = dif.flags&C.MLX5DV_SIG_T10DIF_FLAG_REF_REMAP != 0
		d.Escape = max(pick(dif.flags&C.MLX5DV_SIG_T10DIF_FLAG_APP_ESCAPE != 0, mlx5.AppEscape),
			pick(dif.flags&C.MLX5DV_SIG_T10DIF_FLAG_APP_REF_ESCAPE != 0, mlx5.AppRefEscape))
	case c.sig_type == C.MLX5DV_SIG_TYPE_CRC && c.crc._type == C.MLX5DV_SIG_CRC_TYPE_CRC64_XP10:
		d.Type, seed, ones = mlx5.BlockCRC64, uint64(c.crc.seed), math.MaxUint64
	case c.sig_type == C.MLX5DV_SIG_TYPE_CRC && c.crc._type <= C.MLX5DV_SIG_CRC_TYPE_CRC32C:
		d.Type, seed, ones = mlx5.BlockCRC32+mlx5.SigType(c.crc._type), uint64(uint32(c.crc.seed)), math.MaxUint32
	default:
		return d, driver.Invalid("unknown signature type or flags")
	}
	if seed != 0 && seed != ones {
		return d, driver.Invalid("seed %#x is neither zero nor all ones", seed)
	}
	d.Seed = pick[uint32](seed != 0, math.MaxUint32)
	return d, nil
}

// The device's tweak is little-endian, as the caller's is.
func cryptoBSF(a *C.struct_mlx5dv_crypto_attr) (mlx5.CryptoBSF, error) {
	dek := find[*encryptionKey](a.dek)
	if dek == nil || a.crypto_standard != C.MLX5DV_CRYPTO_STANDARD_AES_XTS ||
		a.signature_crypto_order > C.MLX5DV_SIGNATURE_CRYPTO_ORDER_SIGNATURE_BEFORE_CRYPTO_ON_TX {
		return mlx5.CryptoBSF{}, driver.Invalid("crypto needs a DEK, AES-XTS and a known order")
	}
	orders := [...]mlx5.Order{mlx5.DecryptThenSign, mlx5.SignThenDecrypt}
	if a.encrypt_on_tx {
		orders = [...]mlx5.Order{mlx5.EncryptThenSign, mlx5.SignThenEncrypt}
	}
	return mlx5.CryptoBSF{
		Order: orders[a.signature_crypto_order], DataLen: mlx5.WholeKey, BlockSize: blockBytes(a.data_unit_size),
		Tweak: *as[[16]byte](&a.initial_tweak), DEK: dek.id, KeyTag: *as[[mlx5.KeyTagSize]byte](&a.keytag),
	}, nil
}
