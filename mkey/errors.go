package mkey

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/xts"
)

// Causes of a refused call, which has changed nothing. Such an error also matches [verbena.ErrInvalid].
var (
	ErrKeySize     = xts.ErrKeySize     // the key is not two AES-128 or two AES-256 keys
	ErrEqualHalves = xts.ErrEqualHalves // the data key equals the tweak key

	ErrTag      = errors.New("the tag is not the DEK's")
	ErrSeed     = errors.New("unknown seed")
	ErrLength   = errors.New("the block size forbids this length")
	ErrNotTaken = errors.New("the key is not taken from its pool") // as after a double put
)

// Causes of a pool's refusal.
var (
	ErrPoolExists = errors.New("the PD already has a pool of this kind")
	ErrNoPool     = errors.New("the PD has no pool of this kind")
	ErrPoolInUse  = errors.New("the pool is in use")
	ErrExhausted  = errors.New("the pool has too few idle keys") // get again once some are put back
)

// ErrSignature matches every [SignatureError].
var ErrSignature = errors.New("signature mismatch")

// A Part is a piece of a signature.
type Part uint8

// The parts.
const (
	Checksum Part = iota // a CRC, or the guard of a T10-DIF field
	AppTag
	RefTag
)

func (p Part) String() string { return name(p, "checksum", "application tag", "reference tag") }

// A SignatureError is a signature that did not match its data.
type SignatureError struct {
	Side Side // where the signature was
	Part Part
	// Offset is that of the signature's last byte, from the start of the key on that side.
	Offset int64
	// Expected is what the device computed or was told, and Actual what it found.
	Expected, Actual uint64
}

func (e *SignatureError) Error() string {
	return fmt.Sprintf("%v: the %v at %v offset %d is %#x, expected %#x", ErrSignature, e.Part, e.Side, e.Offset, e.Actual, e.Expected)
}

func (e *SignatureError) Unwrap() error { return ErrSignature }

// signatureError decodes a CQE's error for a key with the given type of field on each side.
func signatureError(e *mlx5.SigError, fields [2]mlx5.SigType) *SignatureError {
	out, shift, bits := &SignatureError{Offset: int64(e.Offset)}, 32, 32
	if e.Memory {
		out.Side = Memory
	}
	switch typ := fields[out.Side]; {
	case e.Syndrome == mlx5.BadRefTag:
		out.Part, shift = RefTag, 0
	case e.Syndrome == mlx5.BadAppTag:
		out.Part, bits = AppTag, 16
	case typ.IsDIF():
		shift, bits = 48, 16
	case typ == mlx5.BlockCRC64:
		shift, bits = 0, 64
	}
	mask := ^uint64(0) >> (64 - bits)
	out.Expected, out.Actual = e.Expected>>shift&mask, e.Actual>>shift&mask
	return out
}

func name[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) {
		return names[v]
	}
	return fmt.Sprintf("%T(%d)", v, uint8(v))
}

// invalid returns an error that matches verbena.ErrInvalid, and whatever format wraps.
func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", verbena.ErrInvalid, fmt.Errorf(format, args...))
}

func made[T any](object *T, op string, err error) (*T, error) {
	if err != nil {
		return nil, bridge.Error(op, err)
	}
	return object, nil
}
