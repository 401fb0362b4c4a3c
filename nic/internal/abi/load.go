//go:build linux && (amd64 || arm64)

package abi

import (
	"fmt"
	"reflect"
	"runtime"
	"sync"

	"github.com/ebitengine/purego"
)

// Verbs holds the functions of libibverbs once LoadVerbs has succeeded.
var Verbs struct {
	GetDeviceList  Func `c:"ibv_get_device_list"`
	FreeDeviceList Func `c:"ibv_free_device_list"`
	OpenDevice     Func `c:"ibv_open_device"`
	QueryDevice    Func `c:"ibv_query_device"`
	QueryPort      Func `c:"ibv_query_port"`
	QueryGIDs      Func `c:"_ibv_query_gid_table"`
	GetAsyncEvent  Func `c:"ibv_get_async_event"`
	AckAsyncEvent  Func `c:"ibv_ack_async_event"`
	AllocPD        Func `c:"ibv_alloc_pd"`
	DeallocPD      Func `c:"ibv_dealloc_pd"`
	RegMR          Func `c:"ibv_reg_mr_iova2"`
	DeregMR        Func `c:"ibv_dereg_mr"`
	CreateChannel  Func `c:"ibv_create_comp_channel"`
	DestroyChannel Func `c:"ibv_destroy_comp_channel"`
	CreateCQ       Func `c:"ibv_create_cq"`
	ResizeCQ       Func `c:"ibv_resize_cq"`
	DestroyCQ      Func `c:"ibv_destroy_cq"`
	GetCQEvent     Func `c:"ibv_get_cq_event"`
	AckCQEvents    Func `c:"ibv_ack_cq_events"`
	CreateSRQ      Func `c:"ibv_create_srq"`
	ModifySRQ      Func `c:"ibv_modify_srq"`
	QuerySRQ       Func `c:"ibv_query_srq"`
	DestroySRQ     Func `c:"ibv_destroy_srq"`
	CreateQP       Func `c:"ibv_create_qp"`
	ModifyQP       Func `c:"ibv_modify_qp"`
	QueryQP        Func `c:"ibv_query_qp"`
	DestroyQP      Func `c:"ibv_destroy_qp"`
	CreateAH       Func `c:"ibv_create_ah"`
	DestroyAH      Func `c:"ibv_destroy_ah"`
	AttachMcast    Func `c:"ibv_attach_mcast"`
	DetachMcast    Func `c:"ibv_detach_mcast"`
}

// CM holds the functions of librdmacm once LoadCM has succeeded.
var CM struct {
	GetDevices     Func `c:"rdma_get_devices"`
	FreeDevices    Func `c:"rdma_free_devices"`
	CreateChannel  Func `c:"rdma_create_event_channel"`
	DestroyChannel Func `c:"rdma_destroy_event_channel"`
	GetEvent       Func `c:"rdma_get_cm_event"`
	AckEvent       Func `c:"rdma_ack_cm_event"`
	CreateID       Func `c:"rdma_create_id"`
	DestroyID      Func `c:"rdma_destroy_id"`
	BindAddr       Func `c:"rdma_bind_addr"`
	ResolveAddr    Func `c:"rdma_resolve_addr"`
	ResolveRoute   Func `c:"rdma_resolve_route"`
	InitQPAttr     Func `c:"rdma_init_qp_attr"`
	Listen         Func `c:"rdma_listen"`
	Connect        Func `c:"rdma_connect"`
	Establish      Func `c:"rdma_establish"`
	Accept         Func `c:"rdma_accept"`
	Reject         Func `c:"rdma_reject"`
	Disconnect     Func `c:"rdma_disconnect"`
	JoinMulticast  Func `c:"rdma_join_multicast"`
	LeaveMulticast Func `c:"rdma_leave_multicast"`
}

var errnoLocation Func

// mutexSize is sizeof(pthread_mutex_t), which C libraries do not agree on.
var mutexSize uintptr = 40

var loadLibc = sync.OnceValue(func() error {
	location, err := purego.Dlsym(purego.RTLD_DEFAULT, "__errno_location")
	errnoLocation = Func(location)
	if _, notGNU := purego.Dlsym(purego.RTLD_DEFAULT, "gnu_get_libc_version"); notGNU == nil && runtime.GOARCH == "arm64" {
		mutexSize = 48
	}
	return err
})

// LoadVerbs loads libibverbs, once.
var LoadVerbs = sync.OnceValue(func() error { return Load("libibverbs.so.1", &Verbs) })

// LoadCM loads librdmacm, once.
var LoadCM = sync.OnceValue(func() error { return Load("librdmacm.so.1", &CM) })

// Load fills the Func fields of *table with the symbols that their tags name.
func Load(library string, table any) error {
	if err := loadLibc(); err != nil {
		return err
	}
	runtime.LockOSThread() // dlerror belongs to the thread
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(library, purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return err
	}
	for field, value := range reflect.ValueOf(table).Elem().Fields() {
		symbol, err := purego.Dlsym(handle, field.Tag.Get("c"))
		if err != nil {
			return fmt.Errorf("%s is older than rdma-core 32: %w", library, err)
		}
		value.SetUint(uint64(symbol))
	}
	return nil
}
