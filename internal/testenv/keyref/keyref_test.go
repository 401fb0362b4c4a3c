package keyref

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/vectors"
)

func TestModelMatchesVectors(t *testing.T) {
	all := vectors.Load(t)
	for _, v := range all.XTS {
		tweak := mlx5.PutTweak(v.Tweak.Lo, v.Tweak.Hi, false)
		for encrypt, want := range map[bool]vectors.Digest{true: v.Encrypted, false: v.Decrypted} {
			if err := want.Check(XTS(v.Key(), v.Data(), v.BlockSize, tweak, encrypt)); err != nil {
				t.Errorf("%s: %v", v.Name, err)
			}
		}
	}
	for _, v := range all.T10DIF {
		d := mlx5.SigDomain{
			Type: mlx5.BlockT10DIF, BlockSize: uint32(v.BlockSize), Seed: uint32(int16(v.Seed)),
			AppTag: v.AppTag, RefTag: v.RefTag, IncrementRef: v.RefIncrement,
		}
		if err := v.Protected.Check(Sign(&d, v.Data())); err != nil {
			t.Errorf("%s: %v", v.Name, err)
		}
	}
}
