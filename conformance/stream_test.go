//go:build linux

package conformance

import (
	"errors"
	"io"
	"testing"

	"github.com/verbena-rdma/verbena/stream"
)

func TestStream(t *testing.T) {
	each(t, func(r *rig) {
		l := must(stream.Config{PD: r.b.pd}.Listen(r.b.anyPort()))
		defer l.Close()
		want := r.pattern(1<<20 + 3)
		var got []byte
		r.together(func() error {
			c, err := l.AcceptContext(r.ctx)
			if err != nil {
				return err
			}
			_, err = io.Copy(c, c)
			return errors.Join(err, c.Close())
		}, func() error {
			c, err := stream.Config{PD: r.a.pd}.Dial(r.ctx, l.Addr().String())
			if err != nil {
				return err
			}
			wrote := make(chan error)
			go func() { wrote <- errors.Join(failed(c.Write(want)), c.CloseWrite()) }()
			got, err = io.ReadAll(c)
			return errors.Join(err, <-wrote, c.Close())
		})
		r.same("the echo", got, want)
	})
}
