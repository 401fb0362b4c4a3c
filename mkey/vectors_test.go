package mkey_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/testenv/vectors"
	"github.com/verbena-rdma/verbena/mkey"
)

// through posts a key's configuration and a read of it in one batch, and
// returns the wire side. Writing that back must restore the data.
func (e end) through(t *testing.T, data []byte, cfg mkey.Config) []byte {
	t.Helper()
	buf, k := slices.Clone(data), must(mkey.New(e.PD, kindFor(cfg)))
	cfg.Spans, cfg.Access = e.spans(buf[:len(buf)/3], buf[len(buf)/3:]), readWrite
	configure, span, err := k.Configure(cfg)
	is(t, err)
	wire := make([]byte, span.Len())
	is(t, e.do(configure, read(e.span(wire), span.Remote())))
	clear(buf)
	is(t, e.do(write(e.span(wire), span.Remote())))
	equal(t, buf, data)
	is(t, k.Check())
	return wire
}

func seed(ones bool) mkey.Seed {
	if ones {
		return mkey.OnesSeed
	}
	return mkey.ZeroSeed
}

func TestXTSVectors(t *testing.T) {
	ends := map[string]end{"le": loop(t), "be": loop(t, func(c *soft.Config) { c.Keys.BigEndianTweak = true })}
	for _, v := range vectors.Load(t).XTS {
		t.Run(v.Name, func(t *testing.T) {
			e := ends[v.TweakMode]
			x := mkey.XTS{DEK: must(mkey.NewDEK(e.PD, v.Key(), nil)), BlockSize: v.BlockSize, Tweak: v.Tweak.Lo, TweakHigh: v.Tweak.Hi}
			for side, want := range map[mkey.Side]vectors.Digest{mkey.Wire: v.Encrypted, mkey.Memory: v.Decrypted} {
				x.Encrypted = side
				is(t, want.Check(e.through(t, v.Data(), mkey.Config{XTS: &x})))

				inPlace := e.span(v.Data())
				_, span := e.key(t, mkey.Config{Spans: []verbena.Span{inPlace}, XTS: &x})
				is(t, e.do(read(inPlace, span.Remote())))
				is(t, want.Check(inPlace.Bytes()))
			}
		})
	}
}

func TestCRCVectors(t *testing.T) {
	e, all := loop(t), vectors.Load(t)
	for _, v := range all.CRC32C {
		t.Run(v.Name, func(t *testing.T) {
			signed, crc := slices.Concat(v.Data(), v.Field), mkey.CRC{Seed: seed(v.Seed != 0)}
			equal(t, e.through(t, v.Data(), mkey.Config{CRC: &crc}), signed)
			crc.Side = mkey.Memory
			equal(t, e.through(t, signed, mkey.Config{CRC: &crc}), v.Data())
		})
	}
	for _, v := range all.CRC32CChain {
		t.Run(v.Name, func(t *testing.T) {
			chain, data, out := must(mkey.NewChain(e.PD)), v.Data(), e.span(make([]byte, v.Length+4))
			var configures, reads []verbena.Request
			at := 0
			for i, n := range v.Parts {
				configure, span, err := must(mkey.New(e.PD, mkey.Signature)).Configure(mkey.Config{
					Spans: e.spans(data[at : at+n]), Access: verbena.RemoteRead,
					CRC: &mkey.CRC{Seed: seed(v.Seed != 0), Chain: chain, First: i == 0, Last: i == len(v.Parts)-1},
				})
				is(t, err)
				configures, reads = append(configures, configure), append(reads, read(out.Slice(at, at+span.Len()), span.Remote()))
				at += n
			}
			is(t, e.do(append(configures, reads...)...))
			equal(t, out.Bytes(), slices.Concat(data, v.Field))

			// Each register is reached from the one before it.
			for i := 1; i < len(v.Parts); i++ {
				data = data[v.Parts[i-1]:]
				_, span := e.key(t, mkey.Config{Spans: e.spans(data[:v.Parts[i]]), CRC: &mkey.CRC{Chain: chain, Last: true}})
				is(t, e.do(chain.Resume(^v.Registers[i-1])))
				equal(t, e.fetch(t, span.Remote())[v.Parts[i]:], binary.LittleEndian.AppendUint32(nil, ^v.Registers[i]))
			}
		})
	}
}

func TestBlockVectors(t *testing.T) {
	e, all := loop(t), vectors.Load(t)
	bothSides := func(t *testing.T, data []byte, f mkey.Field) []byte {
		signed := e.through(t, data, mkey.Config{Blocks: &mkey.Blocks{Wire: f}})
		equal(t, e.through(t, signed, mkey.Config{Blocks: &mkey.Blocks{Memory: f}}), data)
		return signed
	}
	for _, v := range all.T10DIF {
		t.Run(v.Name, func(t *testing.T) {
			is(t, v.Protected.Check(bothSides(t, v.Data(), mkey.Field{
				Type: mkey.T10DIF, BlockSize: v.BlockSize, Seed: seed(v.Seed != 0),
				AppTag: v.AppTag, RefTag: v.RefTag, FixedRefTag: !v.RefIncrement,
			})))
		})
	}
	types := map[string]mkey.FieldType{"crc32": mkey.CRC32, "crc32c": mkey.CRC32C, "crc64": mkey.CRC64}
	for _, v := range all.BlockCRC {
		t.Run(v.Name, func(t *testing.T) {
			var want []byte
			for i, field := range v.Fields {
				want = slices.Concat(want, v.Data()[i*v.BlockSize:][:v.BlockSize], field)
			}
			equal(t, bothSides(t, v.Data(), mkey.Field{Type: types[v.Type], BlockSize: v.BlockSize, Seed: seed(v.SeedAllOnes)}), want)
		})
	}
}
