package driver

import (
	"fmt"
	"strings"
)

// name looks v up in a sparse table, and falls back on its type and number.
func name[T ~uint8](kind string, names []string, v T) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("%s(%d)", kind, uint8(v))
}

type flagName[T any] struct {
	bit  T
	name string
}

func flagNames[T ~uint8 | ~uint32](names []flagName[T], v T, sep string) string {
	if v == 0 {
		return "none"
	}
	var parts []string
	for _, f := range names {
		if v&f.bit != 0 {
			parts = append(parts, f.name)
			v &^= f.bit
		}
	}
	if v != 0 {
		parts = append(parts, fmt.Sprintf("%#x", uint32(v)))
	}
	return strings.Join(parts, sep)
}

var accessNames = []flagName[Access]{
	{LocalWrite, "LocalWrite"}, {RemoteWrite, "RemoteWrite"}, {RemoteRead, "RemoteRead"},
	{RemoteAtomic, "RemoteAtomic"}, {WindowBind, "WindowBind"}, {ZeroBased, "ZeroBased"},
	{OnDemand, "OnDemand"}, {RelaxedOrdering, "RelaxedOrdering"},
}

func (a Access) String() string { return flagNames(accessNames, a, "|") }

var completionFlagNames = []flagName[CompletionFlags]{
	{HasGRH, "HasGRH"}, {HasImm, "HasImm"}, {HasInvalidated, "HasInvalidated"},
}

func (f CompletionFlags) String() string { return flagNames(completionFlagNames, f, "|") }

var maskNames = []flagName[QPMask]{
	{MaskState, "State"}, {MaskCurState, "CurState"}, {MaskNotifyDrained, "NotifyDrained"},
	{MaskAccess, "Access"}, {MaskPKeyIndex, "PKeyIndex"}, {MaskPort, "Port"}, {MaskQKey, "QKey"},
	{MaskAddress, "Address"}, {MaskPathMTU, "PathMTU"}, {MaskTimeout, "Timeout"},
	{MaskRetryCount, "RetryCount"}, {MaskRNRRetry, "RNRRetry"}, {MaskRecvPSN, "RecvPSN"},
	{MaskReadDepth, "ReadDepth"}, {MaskAltPath, "AltPath"}, {MaskMinRNRTimer, "MinRNRTimer"},
	{MaskSendPSN, "SendPSN"}, {MaskResponderDepth, "ResponderDepth"},
	{MaskPathMigState, "PathMigState"}, {MaskCaps, "Caps"}, {MaskDestQPN, "DestQPN"},
}

func (m QPMask) String() string { return flagNames(maskNames, m, ", ") }

var opcodeNames = []string{
	OpWrite: "write", OpWriteImm: "write with immediate", OpSend: "send", OpSendImm: "send with immediate",
	OpRead: "read", OpCompareSwap: "compare-and-swap", OpFetchAdd: "fetch-and-add",
	OpLocalInvalidate: "local invalidate", OpBindWindow: "bind window",
	OpSendInvalidate: "send with invalidate", OpConfigureKey: "configure key", OpAtomicWrite: "atomic write",
}

func (o Opcode) String() string { return name("Opcode", opcodeNames, o) }

var kindNames = []string{
	KindSend: "send", KindWrite: "write", KindRead: "read", KindCompareSwap: "compare-and-swap",
	KindFetchAdd: "fetch-and-add", KindBindWindow: "bind window", KindLocalInvalidate: "local invalidate",
	KindReceive: "receive", KindReceiveWriteImm: "receive of a write's immediate",
	KindConfigureKey: "configure key", KindAtomicWrite: "atomic write",
}

func (k Kind) String() string { return name("Kind", kindNames, k) }

var statusNames = []string{
	StatusSuccess: "success", StatusLocalLength: "local length error",
	StatusLocalQPOperation: "local QP operation error", StatusLocalProtection: "local protection error",
	StatusFlushed: "flushed", StatusWindowBind: "window bind error", StatusBadResponse: "bad response",
	StatusLocalAccess: "local access error", StatusRemoteInvalidRequest: "remote invalid request",
	StatusRemoteAccess: "remote access error", StatusRemoteOperation: "remote operation error",
	StatusRetriesExceeded: "retries exceeded", StatusRNRRetriesExceeded: "receiver-not-ready retries exceeded",
	StatusRemoteAbort: "remote abort", StatusFatal: "fatal error", StatusResponseTimeout: "response timeout",
	StatusGeneral: "general error",
}

func (s Status) String() string { return name("Status", statusNames, s) }

// Error lets a status be the cause inside an error.
func (s Status) Error() string { return s.String() }

func (t QPType) String() string { return name("QPType", []string{RC: "RC", UC: "UC", UD: "UD"}, t) }

func (s QPState) String() string {
	return name("QPState", []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, s)
}

func (t MWType) String() string {
	return name("MWType", []string{MWType1: "type 1", MWType2: "type 2"}, t)
}

var eventNames = []string{
	EventCQOverrun: "CQ overrun", EventQPFatal: "QP fatal error", EventQPInvalidRequest: "invalid request",
	EventQPAccessError: "access error", EventEstablished: "communication established",
	EventSQDrained: "send queue drained", EventDeviceFatal: "device fatal error",
	EventPortActive: "port active", EventPortDown: "port down", EventSRQError: "SRQ error",
	EventSRQLimit: "SRQ limit reached", EventLastWQE: "last WQE reached", EventGIDChange: "GID change",
}

func (t EventType) String() string { return name("EventType", eventNames, t) }

func (s PortState) String() string {
	return name("PortState", []string{PortDown: "down", PortInit: "init", PortArmed: "armed", PortActive: "active"}, s)
}

func (l LinkLayer) String() string {
	return name("LinkLayer", []string{InfiniBand: "InfiniBand", Ethernet: "Ethernet"}, l)
}

func (t GIDType) String() string {
	return name("GIDType", []string{"InfiniBand", "RoCEv1", "RoCEv2"}, t)
}

func (g GID) String() string { return g.Addr().String() }
