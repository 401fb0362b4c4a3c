package mlx5_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"testing"

	. "github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/vectors"
)

type (
	number = vectors.Uint128

	counters struct {
		PI                    uint16
		Available, Unsignaled uint32
	}

	call struct {
		Op                string
		ID                number `json:"wr_id"`
		Flags             Flags
		MKey, RKey        uint32
		DEK, Seed         uint32
		Length            uint64
		RAddr, Tweak      number
		Order             Order  `json:"enc_order"`
		BlockSizeSelector int    `json:"block_size_selector"`
		TweakMode         string `json:"tweak_mode"`
		KeyTag            vectors.Hex
		Domain            string
		Init              bool
		CheckGen          bool   `json:"check_gen"`
		PSV               uint32 `json:"psv_index"`
		SigErrorCount     uint32 `json:"sigerr_count"`
		DataLen           uint32 `json:"raw_data_size"`
		SGEs              []struct {
			Addr         number
			Length, LKey uint32
		}
	}

	wqeVector struct {
		Name  string
		Queue struct {
			counters
			QPN, Blocks uint32
			MaxSGE      int    `json:"max_sge"`
			Mode        string `json:"signal_mode"`
		}
		Calls  []call
		Expect struct {
			counters
			Errors []string
			Ring   []struct {
				Slot uint32
				Hex  vectors.Hex
			}
			Tracking []struct {
				Slot    uint16
				ID      number `json:"wr_id"`
				Release uint32
			}
			Record   vectors.Hex `json:"doorbell_record"`
			Register vectors.Hex `json:"doorbell_register"`
		}
	}

	commandVector struct {
		Name, Op     string
		PDN, Result  uint32
		PoolFlags    int  `json:"pool_flags"`
		RelaxedWrite bool `json:"relaxed_write"`
		RelaxedRead  bool `json:"relaxed_read"`
		Key, In, Out vectors.Hex
	}
)

func loadVectors(t testing.TB) (file struct {
	WQE      []wqeVector
	Commands []commandVector
}) {
	data, err := os.ReadFile("../../testdata/mlx5-wqe.json")
	if err == nil {
		err = json.Unmarshal(data, &file)
	}
	if err != nil || len(file.WQE) == 0 || len(file.Commands) == 0 {
		t.Fatalf("no vectors: %v", err)
	}
	return file
}

const filler = 0xee

func newRing(size uint32) Ring {
	r := Ring{Size: size}
	for range (size + PageSize - 1) / PageSize {
		r.Pages = append(r.Pages, (*Page)(bytes.Repeat([]byte{filler}, PageSize)))
	}
	return r
}

func newQueue(blocks uint32, pi uint16) *SendQueue {
	return &SendQueue{Ring: newRing(blocks * BlockSize), Slots: newRing(blocks * SlotSize), PI: pi, Available: blocks}
}

// postRDMA posts a read or a write from the segments' encoders.
func postRDMA(q *SendQueue, op Opcode, flags Flags, id, addr uint64, key uint32, list []SGE) error {
	w, err := q.Reserve(2+len(list), new([MaxWQE]byte))
	if err != nil {
		return err
	}
	if len(list) > q.MaxSGE {
		return ErrTooBig
	}
	PutRemote(w[Octoword:], addr, key)
	for i, s := range list {
		s.Put(w[(2+i)*Octoword:])
	}
	q.Commit(w, op, flags, 0, id)
	return nil
}

func (c *call) post(t *testing.T, q *SendQueue) (err error) {
	u := UMR{Key: c.MKey, Mask: MaskFree | MaskLength, Context: KeyContext{Length: c.Length}}
	for _, s := range c.SGEs {
		u.Entries = append(u.Entries, SGE{Addr: s.Addr.Lo, Len: s.Length, Key: s.LKey})
	}
	switch c.Op {
	case "rdma_read":
		return postRDMA(q, OpRead, c.Flags, c.ID.Lo, c.RAddr.Lo, c.RKey, u.Entries)
	case "rdma_write":
		return postRDMA(q, OpWrite, c.Flags, c.ID.Lo, c.RAddr.Lo, c.RKey, u.Entries)
	case "set_psv":
		_, err = q.PostSetPSV(SetPSV{Index: c.PSV, Value: uint64(c.Seed) << 32}, c.Flags, c.ID.Lo, new([MaxWQE]byte))
		return err
	case "umr":
	case "umr_crypto":
		u.HasCrypto, u.Crypto = true, CryptoBSF{
			Order: c.Order, DataLen: uint32(c.Length), DEK: c.DEK, KeyTag: [8]byte(c.KeyTag),
			BlockSize: map[int]uint32{1: 512, 2: 520, 3: 4096, 4: 4160, 6: 4048}[c.BlockSizeSelector],
			Tweak:     PutTweak(c.Tweak.Lo, c.Tweak.Hi, c.TweakMode == "be"),
		}
	case "umr_sig":
		u.Mask, u.Context.SigErrorCount = u.Mask|MaskSigErrorCount, c.SigErrorCount%2 == 1
		u.HasSignature, u.Signature = true, SignatureBSF{DataLen: c.DataLen, CheckMask: FieldAll}
		d := map[string]*SigDomain{"wire": &u.Signature.Wire, "memory": &u.Signature.Memory}[c.Domain]
		*d = SigDomain{Type: TransactionCRC32C, Seed: c.Seed, PSV: c.PSV, Init: c.Init, CheckGen: c.CheckGen}
	default:
		t.Fatalf("unknown call %q", c.Op)
	}
	_, err = q.PostUMR(&u, c.Flags, c.ID.Lo, new([MaxWQE]byte))
	return err
}

func TestWQEVectors(t *testing.T) {
	for _, v := range loadVectors(t).WQE {
		t.Run(v.Name, v.run)
	}
}

func (v *wqeVector) run(t *testing.T) {
	q, want := newQueue(v.Queue.Blocks, v.Queue.PI), &v.Expect
	q.QPN, q.Available, q.Unsignaled = v.Queue.QPN, v.Queue.Available, v.Queue.Unsignaled
	q.MaxSGE, q.MaxEntries = v.Queue.MaxSGE, v.Queue.MaxSGE
	q.Mode = map[string]SignalMode{"flags": SignalFlags, "all": SignalAll, "last": SignalLast}[v.Queue.Mode]
	var register [8]byte
	for i, c := range v.Calls {
		var err error
		if c.Op == "doorbell" {
			register, _ = q.Doorbell()
		} else {
			err = c.post(t, q)
		}
		if !errors.Is(err, map[string]error{"EINVAL": ErrInvalid, "ENOMEM": ErrFull, "E2BIG": ErrTooBig}[want.Errors[i]]) {
			t.Errorf("call %d: got %v, want %q", i, err, want.Errors[i])
		}
	}
	if got := (counters{q.PI, q.Available, q.Unsignaled}); got != want.counters {
		t.Errorf("got %+v, want %+v", got, want.counters)
	}
	if want.Record != nil && (!bytes.Equal(q.Record[:], want.Record) || !bytes.Equal(register[:], want.Register)) {
		t.Errorf("doorbell: got %x and %x, want %x and %x", q.Record, register, want.Record, want.Register)
	}
	for _, s := range want.Tracking {
		if got := q.Slot(s.Slot); got.ID != s.ID.Lo || got.Release != s.Release {
			t.Errorf("got record %+v, want %+v", got, s)
		}
	}
	written := map[uint32][]byte{}
	for _, block := range want.Ring {
		written[block.Slot] = block.Hex
	}
	for slot := range v.Queue.Blocks {
		block, ok := written[slot]
		if !ok {
			block = bytes.Repeat([]byte{filler}, BlockSize)
		}
		if got := q.Ring.From(slot * BlockSize)[:len(block)]; !bytes.Equal(got, block) {
			t.Errorf("slot %d:\n got %x\nwant %x", slot, got, block)
		}
	}
}

func TestCommandVectors(t *testing.T) {
	for _, v := range loadVectors(t).Commands {
		var in Input
		var err error
		var result uint32
		switch out := Output(v.Out); v.Op {
		case "create_mkey":
			ctx := PoolKey(v.PDN, v.PoolFlags == 1, v.PoolFlags == 2, &Caps{RelaxedRead: v.RelaxedRead, RelaxedWrite: v.RelaxedWrite})
			in, err = CreateKey(&ctx, nil)
			result = out.Key(ctx.Tag)
		case "create_psv":
			in, err = CreatePSV(v.PDN, 1)
			result = out.PSV(0)
		case "create_dek":
			var d DEK
			if d, err = DEKFor(v.PDN, len(v.Key)); err == nil {
				in, err = CreateDEK(&d, v.Key)
			}
			result = out.ObjectID()
		default:
			t.Fatalf("unknown command %q", v.Op)
		}
		if err != nil || !bytes.Equal(in, v.In) || result != v.Result || len(in.NewOutput()) != len(v.Out) {
			t.Errorf("%s: %v, result %#x, want %#x\n got %x\nwant %x", v.Name, err, result, v.Result, in, v.In)
		}
	}
}
