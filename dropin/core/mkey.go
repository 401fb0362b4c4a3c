//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"errors"
	"math"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// An indirectKey is an mlx5dv_mkey.
type indirectKey struct {
	pd         driver.Commander
	key        uint32 // with the tag that it was made with
	maxEntries int
	crypto     bool
	psvs       []uint32 // memory and wire, if it takes signatures

	mu         sync.Mutex
	transforms transforms
	// sigErrors counts the errors that were polled, and sigError is the one not yet asked for.
	sigErrors int
	sigError  C.struct_mlx5dv_mkey_err
}

// transforms are a key's BSFs. A UMR replaces both at once, and a program may set just one.
type transforms struct {
	hasSignature, hasCrypto bool
	signature               mlx5.SignatureBSF
	crypto                  mlx5.CryptoBSF
}

// command runs what an encoder returned.
func command(pd driver.Commander, in mlx5.Input, err error) (mlx5.Output, error) {
	if err != nil {
		return nil, err
	}
	out := in.NewOutput()
	if err := pd.Command(in, out); err != nil {
		return nil, err
	}
	return out, out.Err()
}

//export vb_create_mkey
func vb_create_mkey(c *C.struct_mlx5dv_mkey, a *C.struct_mlx5dv_mkey_init_attr) C.int {
	if a.create_flags >= C.MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE<<1 || a.create_flags&C.MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT == 0 {
		return C.EOPNOTSUPP
	}
	signs := a.create_flags&C.MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE != 0
	k := &indirectKey{
		pd: find[*domain](a.pd).PD.(driver.Commander), crypto: a.create_flags&C.MLX5DV_MKEY_INIT_ATTR_FLAGS_CRYPTO != 0,
		maxEntries: min((int(a.max_entries)+3)&^3, math.MaxUint16),
	}
	ctx := mlx5.PoolKey(k.pd.Number(), k.crypto, signs, &mlx5.Caps{})
	ctx.Tag, ctx.Rights, ctx.MaxEntries = 0, mlx5.MayReadLocal, uint32(k.maxEntries)
	ctx.RemoteInvalidate = a.create_flags&C.MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE != 0
	in, err := mlx5.CreateKey(&ctx, nil)
	out, err := command(k.pd, in, err)
	if err != nil {
		return errno(err)
	}
	k.key = out.Key(ctx.Tag)
	if signs {
		in, err := mlx5.CreatePSV(k.pd.Number(), 2)
		if out, err = command(k.pd, in, err); err != nil {
			return errno(errors.Join(err, k.close()))
		}
		k.psvs = []uint32{out.PSV(0), out.PSV(1)}
		k.pd.OnSignatureError(k.key, k.record)
	}
	c.lkey, c.rkey, a.max_entries = C.uint32_t(k.key), C.uint32_t(k.key), C.uint16_t(k.maxEntries)
	own(a.pd, c, &object{value: k, rank: rankKey, close: k.close})
	return 0
}

func (k *indirectKey) close() error {
	k.pd.OnSignatureError(k.key, nil)
	_, err := command(k.pd, mlx5.DestroyKey(k.key), nil)
	for i := 0; err == nil && i < len(k.psvs); i++ {
		_, err = command(k.pd, mlx5.DestroyPSV(k.psvs[i]), nil)
	}
	return err
}

// record keeps the part of the field that was wrong.
func (k *indirectKey) record(e mlx5.SigError) {
	k.mu.Lock()
	defer k.mu.Unlock()
	domain := &k.transforms.signature.Wire
	if e.Memory {
		domain = &k.transforms.signature.Memory
	}
	kind, shift, mask := uint32(C.MLX5DV_MKEY_SIG_BLOCK_BAD_GUARD), 32, uint64(math.MaxUint32)
	switch {
	case e.Syndrome == mlx5.BadRefTag:
		kind, shift = C.MLX5DV_MKEY_SIG_BLOCK_BAD_REFTAG, 0
	case e.Syndrome == mlx5.BadAppTag:
		kind, mask = C.MLX5DV_MKEY_SIG_BLOCK_BAD_APPTAG, math.MaxUint16
	case domain.Type.IsDIF():
		shift = 48
	case domain.Type == mlx5.BlockCRC64:
		shift, mask = 0, math.MaxUint64
	}
	k.sigErrors++
	k.sigError.err_type = kind
	*as[C.struct_mlx5dv_sig_err](&k.sigError.err) = C.struct_mlx5dv_sig_err{
		actual_value: C.uint64_t(e.Actual >> shift & mask), expected_value: C.uint64_t(e.Expected >> shift & mask), offset: C.uint64_t(e.Offset),
	}
}

//export vb_check_mkey
func vb_check_mkey(c *C.struct_mlx5dv_mkey, out *C.struct_mlx5dv_mkey_err) C.int {
	k := find[*indirectKey](c)
	if k.psvs == nil {
		return errno(driver.Invalid("the key was made without MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE"))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	*out, k.sigError = k.sigError, C.struct_mlx5dv_mkey_err{}
	return 0
}

//export vb_pipeline_qp
func vb_pipeline_qp(c *C.struct_ibv_qp) C.int {
	find[*queuePair](c).DrainOnSignatureError()
	return 0
}

//export vb_cancel_sends
func vb_cancel_sends(c *C.struct_ibv_qp, id C.uint64_t) C.int {
	n, err := find[*queuePair](c).Cancel(uint64(id))
	return C.int(n) - errno(err)
}
