package driver

import "github.com/verbena-rdma/verbena/internal/mlx5"

// KeyWork is the body of a request that changes a key.
type KeyWork struct {
	// Window, with the fields below it, is the work of OpBindWindow: open
	// Range of Region to peers with Access, under NewKey.
	Window MW
	Region MR
	Range  Span
	Access Access
	NewKey uint32

	// UMR and then PSVs are the WQEs of OpConfigureKey. Only the last one
	// completes. UMR may be nil. The request holds Range.Mem, as a bind does.
	UMR  *mlx5.UMR
	PSVs []mlx5.SetPSV
}

// A Commander is a PD of a device that takes mlx5 commands, and so has
// indirect keys.
type Commander interface {
	// Number is the PD's number in commands.
	Number() uint32
	// Command runs one command. Its status is in out; the error is for a
	// device that could not run it at all.
	Command(in, out []byte) error
	// OnSignatureError sets the receiver of the signature-error CQEs of one key,
	// or removes it. Poll calls it before it returns the completion behind them.
	OnSignatureError(key uint32, f func(mlx5.SigError))
	// CollectSignatureErrors passes on those that are still in some CQ.
	CollectSignatureErrors()
	// Execute runs a UMR outside the program's QPs, and returns once it is done.
	Execute(mlx5.WQE) error
}

// Rights returns the access as a key context has it.
func (a Access) Rights() mlx5.Rights {
	rights := mlx5.MayReadLocal
	for bit, right := range [...]mlx5.Rights{mlx5.MayWriteLocal, mlx5.MayWriteRemote, mlx5.MayReadRemote, mlx5.MayAtomic} {
		if a&(1<<bit) != 0 {
			rights |= right
		}
	}
	return rights
}
