package keys

import (
	"math"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

func TestMemoryFaults(t *testing.T) {
	r := newRig(t, Config{})
	pages, err := mem.Map(4096)
	r.must(err)
	defer mem.Unmap(pages)
	good := make([]byte, 4096)

	var addressSpace []byte
	header := (*[3]uintptr)(unsafe.Pointer(&addressSpace))
	header[1], header[2] = math.MaxInt, math.MaxInt
	onDemand := r.region(everything|driver.OnDemand, addressSpace)
	r.want(r.write(onDemand, int(mem.Addr(pages)), []byte("here")), nil)
	r.equal(pages[:4], []byte("here"))
	r.want(r.write(onDemand, 8, good), faultMemory)
	r.want(r.write(onDemand, 1<<62, good), faultMemory)

	r.must(unix.Mprotect(pages, unix.PROT_NONE))
	for _, sides := range [][2][]byte{{pages, good}, {good, pages}} {
		behind, other := sides[0], sides[1]
		for _, key := range []uint32{
			r.region(everything, behind), r.region(everything, behind[:9], behind[9:]),
			r.configured(xtsCase(mlx5.EncryptThenSign, 512, good), behind), r.configured(crcCase(0, true, false, 4096), behind),
		} {
			r.want(r.move(&transfer{key: key, right: RemoteRead}, other), faultMemory)
			r.want(r.write(key, 0, other), faultMemory)
		}
	}
	var a Access
	r.want(r.Open(&a, onDemand, mem.Addr(pages), 8, RemoteAtomic, me), nil)
	_, f := a.Atomic(false, 0, 1)
	r.want(f, faultMemory)
	a.Close()
	r.Close() // hangs if a fault left a lock or a pin behind
}
