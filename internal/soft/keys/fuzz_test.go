package keys

import (
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
)

// fuzzRig makes the same keys each time, over the middle of buf.
func fuzzRig(t tb, buf []byte) (rig, []mlx5.UMR) {
	r := newRig(t, Config{})
	entry := sge(r.region(everything, buf[8:len(buf)-8]), 0, 2080)
	blocks := xtsCase(mlx5.SignThenEncrypt, 520, nil)
	blocks.HasSignature = true
	blocks.Signature.Wire = mlx5.SigDomain{Type: mlx5.BlockT10DIF, BlockSize: 512}
	blocks.Signature.Memory = mlx5.SigDomain{Type: mlx5.BlockCRC64, BlockSize: 512}
	total := crcCase(0, true, true, 2080)
	total.HasCrypto, total.Key, total.Crypto = true, blocks.Key, mlx5.CryptoBSF{Order: mlx5.EncryptThenSign, BlockSize: 520}
	strided := list(r.indirect(false, false))
	strided.Strides, strided.Rounds = []mlx5.Stride{{Key: entry.Key, Count: 520, Step: 600}}, 4
	strided.Context.Length = 2080
	var bind mlx5.UMR
	mlx5.BindUMR(&bind, mlx5.Bind{Type2: true, Key: r.window(driver.MWType2), QPN: me.QPN, Range: entry, RemoteWrite: true}, new([1]mlx5.SGE))
	return r, []mlx5.UMR{r.transforming(blocks, entry), r.transforming(total, entry), strided, bind}
}

// FuzzExecute runs any WQE, and then any transfer through the key that it names.
func FuzzExecute(f *testing.F) {
	r, seeds := fuzzRig(f, make([]byte, 4096))
	for _, u := range seeds {
		f.Add([]byte(r.encode(u)), uint16(0), uint16(2080), uint16(2080), uint8(100))
	}
	f.Fuzz(func(t *testing.T, wqe []byte, addr, n, sent uint16, mtu uint8) {
		buf := make([]byte, 4096)
		r, _ := fuzzRig(t, buf)
		if len(wqe) < mlx5.Octoword || n == 0 || r.Execute(wqe, me) != nil {
			return
		}
		key, data := mlx5.WQE(wqe).Imm(), keyref.Bytes(1, int(n))
		for _, right := range []Right{RemoteWrite, LocalWrite, RemoteRead} {
			r.move(&transfer{key: key, addr: int(addr), right: right, mtu: 8 * int(mtu)}, data)
		}
		var a Access
		var carry Carry
		if sent = min(sent, n); r.Open(&a, key, uint64(addr), uint64(n), LocalWrite, me) == nil && a.Write(data[:sent], 0, &carry) == nil {
			a.Finish(uint64(sent), &carry)
		}
		a.Close()
		r.equal(slices.Concat(buf[:8], buf[4088:]), make([]byte, 16))
		r.Close()
	})
}

func FuzzCommand(f *testing.F) {
	_, seeds := fuzzRig(f, make([]byte, 4096))
	ctx := mlx5.PoolKey(me.PD, true, true, &mlx5.Caps{})
	key, _ := mlx5.CreateKey(&ctx, seeds[0].Entries)
	psv, _ := mlx5.CreatePSV(me.PD, 2)
	dek, _ := mlx5.CreateDEK(&mlx5.DEK{PD: me.PD}, keyref.Bytes(1, 32))
	for _, in := range []mlx5.Input{
		key, psv, dek, mlx5.QueryCaps(mlx5.CryptoCaps), mlx5.DestroyKey(seeds[0].Key),
		mlx5.DestroyPSV(seeds[1].Signature.Wire.PSV), mlx5.QueryDEK(seeds[0].Crypto.DEK), mlx5.DestroyDEK(seeds[0].Crypto.DEK),
	} {
		f.Add([]byte(in), uint16(len(in.NewOutput())))
	}
	f.Fuzz(func(t *testing.T, in []byte, outLen uint16) {
		r, _ := fuzzRig(t, make([]byte, 4096))
		before, out := r.objects[me.PD], make(mlx5.Output, int(outLen)+1)
		r.Command(me.PD, in, out)
		if after := r.objects[me.PD]; out.Err() != nil && after != before || after != r.keys.live-1+r.psvs.live+r.deks.live {
			t.Fatalf("%v, and the PD went from %d objects to %d", out.Err(), before, after)
		}
		r.Close()
	})
}
