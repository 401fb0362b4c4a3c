// Httpstream serves a directory and fetches from it with net/http, over RDMA.
//
//	httpstream serve 127.0.0.1:7471 docs &
//	httpstream get http://127.0.0.1:7471/stream.md
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/stream"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "httpstream:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 3 && args[0] == "serve":
		l, err := stream.Listen(args[1])
		if err != nil {
			return err
		}
		return serve(l, os.DirFS(args[2]))
	case len(args) == 2 && args[0] == "get":
		return get(context.Background(), os.Stdout, args[1])
	}
	return errors.New("usage: httpstream serve ADDR DIR | get URL")
}

// serve knows nothing of RDMA.
func serve(l net.Listener, files fs.FS) error {
	server := http.Server{Handler: http.FileServerFS(files), ReadHeaderTimeout: 10 * time.Second}
	return server.Serve(l)
}

func get(ctx context.Context, w io.Writer, url string) error {
	client := http.Client{Transport: &http.Transport{DialContext: stream.Config{}.DialContext}}
	defer client.CloseIdleConnections()

	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, response.Status)
	}
	_, err = io.Copy(w, response.Body)
	return err
}
