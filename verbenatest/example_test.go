package verbenatest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"testing"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// A test sees its messages survive a bad link, and then meets an error path.
func ExampleNewPair() {
	t := new(exampleT) // a test passes its *testing.T
	defer t.end()

	p := verbenatest.NewPair(t, &verbenatest.Options{Faults: verbena.Faults{Drop: 0.1, Reorder: 0.1, Seed: 7}})
	fmt.Println(p.Client.Conn.Send(t.Context(), []byte("hello")))

	p.SetFaults(verbena.Faults{})
	local, target := p.Client.Alloc(8), p.Server.Alloc(8)
	stale := target.Remote()
	_ = target.Close()
	err := p.Client.Conn.Write(t.Context(), local.Span(), stale)
	fmt.Println(errors.Is(err, verbena.StatusRemoteAccess))
	// Output:
	// <nil>
	// true
}

// exampleT is as much of a test as NewPair needs.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (*exampleT) Helper()                           {}
func (*exampleT) Context() context.Context          { return context.Background() }
func (*exampleT) Errorf(format string, args ...any) { log.Fatalf(format, args...) }
func (*exampleT) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
func (t *exampleT) Cleanup(f func())                { t.cleanups = append(t.cleanups, f) }

func (t *exampleT) end() {
	for _, f := range t.cleanups {
		f()
	}
}
