// Package mkey provides indirect memory keys: keys that gather scattered
// buffers into one range, and encrypt and checksum the bytes as they move.
//
// A [Key] is configured by a posted request, so that the configuration and the
// transfer go out in one batch:
//
//	configure, span, err := key.Configure(mkey.Config{
//		Spans: []verbena.Span{header, payload},
//		XTS:   &mkey.XTS{DEK: dek, BlockSize: 4096, Tweak: blockNumber},
//	})
//	err = conn.Do(ctx, configure, verbena.Request{Op: verbena.OpWrite, Local: span, Remote: remote})
//
// A key has two sides. [Memory] is the bytes in the buffers, and [Wire] the
// bytes that requests and peers see. Offsets and lengths in requests count wire bytes.
//
// The software adapter has these keys on every link. A device that lacks them
// says so in its [verbena.Features], and gives a [*verbena.UnsupportedError] here.
package mkey
