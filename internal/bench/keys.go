package bench

import (
	"context"
	"crypto/aes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"

	"golang.org/x/crypto/xts"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
)

// With Spec.Key, the local side of every request is an indirect key over just
// that message: the source of a write or a send, or the target of a read.

const (
	maxKeys   = 1 << 16
	maxPieces = 16
	crcSize   = 4
	dekSize   = 64 // AES-256
)

// pieces returns how many equal pieces a gathering key has. It joins them backwards.
func pieces(size int) int { return min(size&-size, maxPieces) }

func (f *flow) dek() []byte {
	key := make([]byte, dekSize)
	(^f.pattern).fill(key, 0)
	return key
}

// keyIndex returns the place in f.keyed of the key for a message.
func (f *flow) keyIndex(c *cursor) int {
	if f.op == verbena.OpRead {
		return c.to / f.stride
	}
	return c.shift/f.step*f.slots + c.to/f.stride
}

// makeKeys makes and configures a key for each place that a message can have.
func (f *flow) makeKeys(ctx context.Context, pd *verbena.PD) (err error) {
	count := f.slots
	if f.op != verbena.OpRead {
		count *= f.steps
	}
	if count > maxKeys {
		return fmt.Errorf("this --working-set and --size would take %d keys, and the limit is %d", count, maxKeys)
	}
	var dek *mkey.DEK
	if f.spec.Key == KeyXTS {
		if dek, err = mkey.NewDEK(pd, f.dek(), nil); err != nil {
			return err
		}
	}
	for c := (cursor{}); len(f.keyed) < count; f.advance(&c) {
		kind, cfg := f.keyConfig(&c, dek)
		key, err := mkey.New(pd, kind)
		if err != nil {
			return err
		}
		configure, span, err := key.Configure(cfg)
		if err == nil {
			err = f.post([]verbena.Request{configure}, true)
		}
		if err == nil {
			_, err = f.drain(ctx)
		}
		if err != nil {
			return err
		}
		f.keyed = append(f.keyed, span)
	}
	return nil
}

func (f *flow) keyConfig(c *cursor, dek *mkey.DEK) (mkey.Kind, mkey.Config) {
	// The transformed bytes are on the side that the message goes to.
	var (
		cfg    mkey.Config
		memory verbena.Span
		side   = mkey.Wire
	)
	if f.op == verbena.OpRead {
		memory, side, cfg.Access = f.target.Slice(c.to, c.to+f.size), mkey.Memory, verbena.LocalWrite
	} else {
		memory = f.source.Slice(c.from(), c.from()+f.spec.Size)
	}
	cfg.Spans = []verbena.Span{memory}
	switch f.spec.Key {
	case KeyXTS:
		cfg.XTS = &mkey.XTS{DEK: dek, BlockSize: xtsBlock, Encrypted: side}
		return mkey.Crypto, cfg
	case KeyCRC32C:
		cfg.CRC = &mkey.CRC{Side: side}
		return mkey.Signature, cfg
	}
	cfg.Spans = nil
	for end, each := f.size, f.size/pieces(f.size); end > 0; end -= each {
		cfg.Spans = append(cfg.Spans, memory.Slice(end-each, end))
	}
	return mkey.Plain, cfg
}

// compareKeyed checks a message against what code other than the adapter's makes of its source.
func (f *flow) compareKeyed(c *cursor, got []byte) error {
	want := make([]byte, f.spec.Size, f.size)
	f.pattern.fill(want, c.from())
	switch f.spec.Key {
	case KeyXTS:
		cipher, err := xts.NewCipher(aes.NewCipher, f.dek())
		if err != nil {
			return err
		}
		for at := 0; at < len(want); at += xtsBlock {
			block := want[at : at+xtsBlock]
			cipher.Encrypt(block, block, uint64(at/xtsBlock))
		}
	case KeyCRC32C:
		want = binary.LittleEndian.AppendUint32(want, crc32.Checksum(want, crc32.MakeTable(crc32.Castagnoli)))
	case KeyGather:
		parts := slices.Collect(slices.Chunk(want, f.size/pieces(f.size)))
		slices.Reverse(parts)
		want = slices.Concat(parts...)
	}
	return same(c.n, got, want, 0)
}
