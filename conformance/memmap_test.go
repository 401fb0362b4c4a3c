//go:build linux

package conformance

import (
	"testing"

	v "github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/memmap"
)

func TestMemoryMaps(t *testing.T) {
	each(t, func(r *rig) {
		a, _ := r.rc()
		local := must(memmap.Open(r.a.pd, v.LocalWrite, nil))
		defer local.Close()
		arena := must(memmap.Alloc(4 * memmap.PageSize))
		defer func() { check(memmap.Unregister(arena)) }()
		remote := must(memmap.Open(r.b.pd, v.RemoteRead|v.RemoteWrite, nil))
		defer remote.Close()

		const n = 5000
		from, via, to := arena[1:][:n], arena[5555:][:n], arena[11111:][:n]
		copy(from, r.pattern(n))
		there := must(remote.Translate(via)).Remote()
		a.do(v.Request{Op: v.OpWrite, Local: must(local.Translate(from)), Remote: there})
		a.do(v.Request{Op: v.OpRead, Local: must(local.Translate(to)), Remote: there})
		r.same("what came back", to, from)

		check(remote.Close())
		a.do(v.Request{Op: v.OpRead, Local: must(local.Translate(to)), Remote: there}, v.StatusRemoteAccess)

		pd := must(memmap.GetPD(r.a.dev, nil))
		defer memmap.PutPD(pd)
		equal(r, "the shared PD", must(memmap.GetPD(r.a.dev, nil)), pd)
		memmap.PutPD(pd)
	})
}
