//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

const (
	credentialSize = 48
	logMaxDEKs     = 16
)

// A caller may have a shorter struct, so only the parts that it asks for are written.
//
//export vb_query_mlx5
func vb_query_mlx5(out *C.struct_mlx5dv_context) C.int {
	out.version, out.flags = 0, C.MLX5DV_CONTEXT_FLAGS_CQE_V1
	out.comp_mask &= C.MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD | C.MLX5DV_CONTEXT_MASK_CRYPTO_OFFLOAD
	if out.comp_mask&C.MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD != 0 {
		out.sig_caps = C.struct_mlx5dv_sig_caps{
			block_size: C.MLX5DV_BLOCK_SIZE_CAP_4160<<1 - 1,
			block_prot: C.MLX5DV_SIG_PROT_CAP_T10DIF | C.MLX5DV_SIG_PROT_CAP_CRC,
			t10dif_bg:  C.MLX5DV_SIG_T10DIF_BG_CAP_CRC | C.MLX5DV_SIG_T10DIF_BG_CAP_CSUM,
			crc_type:   C.MLX5DV_SIG_CRC_TYPE_CAP_CRC32 | C.MLX5DV_SIG_CRC_TYPE_CAP_CRC32C | C.MLX5DV_SIG_CRC_TYPE_CAP_CRC64_XP10,
		}
	}
	if wrapped := config.ImportKey != nil; out.comp_mask&C.MLX5DV_CONTEXT_MASK_CRYPTO_OFFLOAD != 0 {
		out.crypto_caps = C.struct_mlx5dv_crypto_caps{
			crypto_engines:        C.MLX5DV_CRYPTO_ENGINES_CAP_AES_XTS_MULTI_BLOCK<<1 - 1,
			wrapped_import_method: pick[C.uint8_t](wrapped, C.MLX5DV_CRYPTO_WRAPPED_IMPORT_METHOD_CAP_AES_XTS),
			flags:                 C.MLX5DV_CRYPTO_CAPS_CRYPTO | pick[C.uint32_t](wrapped, C.MLX5DV_CRYPTO_CAPS_WRAPPED_CRYPTO_OPERATIONAL),
			log_max_num_deks:      logMaxDEKs,
		}
	}
	return 0
}

// Of the commands that need no PD, the adapter has only the query of capabilities.
//
//export vb_query_caps
func vb_query_caps(in unsafe.Pointer, inSize C.size_t, out unsafe.Pointer, outSize C.size_t) C.int {
	if inSize < mlx5.HeaderSize || outSize < mlx5.HeaderSize {
		return C.EINVAL
	}
	query, reply := mlx5.Input(unsafe.Slice((*byte)(in), inSize)), mlx5.Output(unsafe.Slice((*byte)(out), outSize))
	if query.Command() != mlx5.CmdQueryCaps {
		return C.EOPNOTSUPP
	}
	// The other pages are about features that are absent, as their zeros say.
	clear(reply)
	if _, known := query.CapsPage(); known {
		device.Keys().Command(0, query, reply)
	}
	return pick[C.int](reply.Err() != nil, C.EREMOTEIO)
}

//export vb_pd_number
func vb_pd_number(pd *C.struct_ibv_pd, number *C.uint32_t) C.int {
	*number = C.uint32_t(find[*domain](pd).PD.(driver.Commander).Number())
	return 0
}

// Any credential that was wrapped under the import key is good.
//
//export vb_check_credential
func vb_check_credential(credential unsafe.Pointer, size C.size_t) C.int {
	if config.ImportKey == nil {
		return errno(&driver.UnsupportedError{Device: C.VB_DEVICE_NAME, Feature: "crypto logins without VERBENA_IMPORT_KEY"})
	}
	if credential == nil || size != credentialSize {
		return C.EINVAL
	}
	plain, ok := keys.Unwrap(config.ImportKey, unsafe.Slice((*byte)(credential), size))
	clear(plain)
	return pick[C.int](!ok, C.EINVAL)
}

// An encryptionKey is an mlx5dv_dek.
type encryptionKey struct {
	pd driver.Commander
	id uint32
}

//export vb_create_dek
func vb_create_dek(c *C.struct_mlx5dv_dek, a *C.struct_mlx5dv_dek_init_attr, wrapped C.int) C.int {
	switch {
	case a.key_size > C.MLX5DV_CRYPTO_KEY_SIZE_256 || a.key_purpose != C.MLX5DV_CRYPTO_KEY_PURPOSE_AES_XTS:
		return C.EINVAL
	case flag(wrapped) != (config.ImportKey != nil):
		return errno(driver.Invalid("with VERBENA_IMPORT_KEY set, a DEK needs a crypto login"))
	}
	k := &encryptionKey{pd: find[*domain](a.pd).PD.(driver.Commander)}
	dek := mlx5.DEK{
		PD: k.pd.Number(), AES256: a.key_size == C.MLX5DV_CRYPTO_KEY_SIZE_256, HasTag: bool(a.has_keytag), Opaque: *as[[8]byte](&a.opaque),
	}
	size := dek.MaterialLen() + pick(flag(wrapped), mlx5.WrapOverhead)
	in, err := mlx5.CreateDEK(&dek, as[[len(a.key)]byte](&a.key)[:size])
	defer clear(in)
	out, err := command(k.pd, in, err)
	if err != nil {
		return errno(err)
	}
	k.id = out.ObjectID()
	own(a.pd, c, &object{value: k, rank: rankRegion, close: func() error {
		_, err := command(k.pd, mlx5.DestroyDEK(k.id), nil)
		return err
	}})
	return 0
}

//export vb_query_dek
func vb_query_dek(c *C.struct_mlx5dv_dek, a *C.struct_mlx5dv_dek_attr) C.int {
	k := find[*encryptionKey](c)
	out, err := command(k.pd, mlx5.QueryDEK(k.id), nil)
	if err != nil {
		return errno(err)
	}
	dek := out.DEK()
	a.state, *as[[8]byte](&a.opaque) = pick[uint32](dek.Failed, C.MLX5DV_DEK_STATE_ERROR), dek.Opaque
	return 0
}
