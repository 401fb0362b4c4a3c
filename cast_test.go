package verbena

import (
	"reflect"
	"strings"
	"testing"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestLayouts(t *testing.T) {
	for public, private := range map[any]any{
		new(Request): new(driver.Request), new(Receive): new(driver.Receive),
		new(Completion): new(driver.Completion), new(Counters): new(driver.Counters),
	} {
		compareTypes(t, reflect.TypeOf(public).Elem(), reflect.TypeOf(private).Elem())
	}
}

func compareTypes(t *testing.T, a, b reflect.Type) {
	// A Destination is used only through a pointer, and the driver's is its start.
	prefix := a == reflect.TypeFor[Destination]()
	switch {
	case a == b:
	case a.Kind() != b.Kind() || a.Size() != b.Size() && !prefix:
		t.Errorf("%v differs from %v", a, b)
	case a.Kind() == reflect.Pointer || a.Kind() == reflect.Slice:
		compareTypes(t, a.Elem(), b.Elem())
	case a.Kind() == reflect.Struct && a.NumField() != b.NumField() && !prefix:
		t.Errorf("%v and %v have different fields", a, b)
	case a.Kind() == reflect.Struct:
		for i := range b.NumField() {
			fa, fb := a.Field(i), b.Field(i)
			if !strings.EqualFold(fa.Name, fb.Name) || fa.Offset != fb.Offset || fa.Tag != "" && fb.Tag != "" && fa.Tag != fb.Tag {
				t.Errorf("%v.%s is not %v.%s", a, fa.Name, b, fb.Name)
			}
			compareTypes(t, fa.Type, fb.Type)
		}
	case a.Kind() < reflect.Uint8 || a.Kind() > reflect.Uint32:
		t.Errorf("cannot tell whether %v is %v", a, b)
	}
}

func sameValues[A, B ~uint8 | ~uint32](t *testing.T, pairs map[A]B) {
	t.Helper()
	for a, b := range pairs {
		if uint32(a) != uint32(b) {
			t.Errorf("%T %d is %d in the driver", a, a, b)
		}
	}
}

func TestConstantsAreTheDrivers(t *testing.T) {
	sameValues(t, map[Access]driver.Access{
		LocalWrite: driver.LocalWrite, RemoteWrite: driver.RemoteWrite, RemoteRead: driver.RemoteRead,
		RemoteAtomic: driver.RemoteAtomic, WindowBind: driver.WindowBind, ZeroBased: driver.ZeroBased,
		OnDemand: driver.OnDemand, RelaxedOrdering: driver.RelaxedOrdering,
	})
	sameValues(t, map[Opcode]driver.Opcode{
		OpWrite: driver.OpWrite, OpWriteImm: driver.OpWriteImm, OpSend: driver.OpSend, OpSendImm: driver.OpSendImm,
		OpRead: driver.OpRead, OpCompareSwap: driver.OpCompareSwap, OpFetchAdd: driver.OpFetchAdd,
		OpLocalInvalidate: driver.OpLocalInvalidate, OpBindWindow: driver.OpBindWindow,
		OpSendInvalidate: driver.OpSendInvalidate, OpConfigureKey: driver.OpConfigureKey,
	})
	sameValues(t, map[Kind]driver.Kind{
		KindSend: driver.KindSend, KindWrite: driver.KindWrite, KindRead: driver.KindRead,
		KindCompareSwap: driver.KindCompareSwap, KindFetchAdd: driver.KindFetchAdd, KindBindWindow: driver.KindBindWindow,
		KindLocalInvalidate: driver.KindLocalInvalidate, KindReceive: driver.KindReceive,
		KindReceiveWriteImm: driver.KindReceiveWriteImm, KindConfigureKey: driver.KindConfigureKey,
	})
	sameValues(t, map[CompletionFlags]driver.CompletionFlags{
		HasGRH: driver.HasGRH, HasImm: driver.HasImm, HasInvalidated: driver.HasInvalidated,
	})
	sameValues(t, map[Status]driver.Status{
		StatusSuccess: driver.StatusSuccess, StatusLocalLength: driver.StatusLocalLength,
		StatusLocalQPOperation: driver.StatusLocalQPOperation, StatusLocalProtection: driver.StatusLocalProtection,
		StatusFlushed: driver.StatusFlushed, StatusWindowBind: driver.StatusWindowBind,
		StatusBadResponse: driver.StatusBadResponse, StatusLocalAccess: driver.StatusLocalAccess,
		StatusRemoteInvalidRequest: driver.StatusRemoteInvalidRequest, StatusRemoteAccess: driver.StatusRemoteAccess,
		StatusRemoteOperation: driver.StatusRemoteOperation, StatusRetriesExceeded: driver.StatusRetriesExceeded,
		StatusRNRRetriesExceeded: driver.StatusRNRRetriesExceeded, StatusRemoteAbort: driver.StatusRemoteAbort,
		StatusFatal: driver.StatusFatal, StatusResponseTimeout: driver.StatusResponseTimeout, StatusGeneral: driver.StatusGeneral,
	})
	sameValues(t, map[QPType]driver.QPType{RC: driver.RC, UC: driver.UC, UD: driver.UD})
	sameValues(t, map[QPState]driver.QPState{
		StateReset: driver.StateReset, StateInit: driver.StateInit, StateRTR: driver.StateRTR, StateRTS: driver.StateRTS,
		StateSQD: driver.StateSQD, StateSQE: driver.StateSQE, StateError: driver.StateError,
	})
	sameValues(t, map[WindowType]driver.MWType{WindowType1: driver.MWType1, WindowType2: driver.MWType2})
	sameValues(t, map[EventType]driver.EventType{
		EventCQOverrun: driver.EventCQOverrun, EventQPFatal: driver.EventQPFatal,
		EventQPInvalidRequest: driver.EventQPInvalidRequest, EventQPAccessError: driver.EventQPAccessError,
		EventEstablished: driver.EventEstablished, EventSQDrained: driver.EventSQDrained,
		EventDeviceFatal: driver.EventDeviceFatal, EventPortActive: driver.EventPortActive,
		EventPortDown: driver.EventPortDown, EventSRQError: driver.EventSRQError, EventSRQLimit: driver.EventSRQLimit,
		EventLastWQE: driver.EventLastWQE, EventGIDChange: driver.EventGIDChange,
	})
	sameValues(t, map[PortState]driver.PortState{
		PortDown: driver.PortDown, PortInit: driver.PortInit, PortArmed: driver.PortArmed, PortActive: driver.PortActive,
	})
	sameValues(t, map[LinkLayer]driver.LinkLayer{InfiniBand: driver.InfiniBand, Ethernet: driver.Ethernet})
	sameValues(t, map[GIDType]driver.GIDType{
		GIDInfiniBand: driver.GIDInfiniBand, GIDRoCEv1: driver.GIDRoCEv1, GIDRoCEv2: driver.GIDRoCEv2,
	})
	if GRHSize != driver.GRHSize {
		t.Error("GRHSize differs")
	}
}

// A Conn that leaves its queues to the caller is one allocation in this package, and a closure.
func TestConnIsSmall(t *testing.T) {
	if size := unsafe.Sizeof(Conn{}); size > 256 {
		t.Errorf("a Conn takes %d bytes", size)
	}
}
